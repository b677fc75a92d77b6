"""Draw overview.png, a panel for each transform: `python docs/images/overview.py`.

The weights are timm's resnet18.a1_in1k. The photographs come with scikit-image: the cup is by
Rachel Michetti, the retina by Mikael Häggström, and the astronaut by NASA.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from skimage import data
from torch import nn
from torchvision.transforms import v2

import functional_grads as fg


def prepared(photo, size=None):
    image = v2.functional.to_image(photo) / 255
    if size is not None:
        image = v2.functional.center_crop(v2.functional.resize(image, size), size)
    return v2.functional.normalize(image, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])[None]


def stem(resnet):
    return nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool)


def saliency(resnet, ax):
    """The mean of 32 noisy copies' gradients, which is smoother than any one of them."""
    image = prepared(data.coffee(), 160)
    top = resnet(image).argmax()
    copies = image + 0.3 * torch.randn(32, *image.shape[1:])
    grads = fg.per_sample_grad(lambda x: resnet(x)[:, top])(copies)
    fg.plot.signed_map(grads.mean(0), image, colorbar=False, ax=ax)
    return "per_sample_grad", "saliency, averaged over 32 noisy copies"


def derivative(_, ax):
    axis = torch.linspace(-1, 1, 2048)

    def render(position):
        sources = (position, -position)
        distances = [((axis - x) ** 2 + axis[:, None] ** 2 + 1e-3).sqrt() for x in sources]
        return sum(torch.cos(30 * distance) / (1 + 2 * distance) for distance in distances)

    fg.plot.signed_map(fg.pixel_jacobian(render)(torch.tensor(0.3)), colorbar=False, ax=ax)
    return "pixel_jacobian", "2048² ripples, as their sources part"


def patch(resnet, ax):
    trunk, image = nn.Sequential(stem(resnet), resnet.layer1), prepared(data.retina())
    top, left, size = 280, 490, 64
    window = fg.at[:, :, top : top + size, left : left + size]
    feature = F.one_hot(torch.tensor(7), 64).view(64, 1, 1)
    grad = fg.input_patch_grad(trunk, window, cotangent=feature)(image)

    ax.imshow(data.retina())
    inset = ax.inset_axes((0.38, 0.02, 0.6, 0.6))
    fg.plot.signed_map(grad, image[window], colorbar=False, ax=inset)
    ax.indicate_inset((left, top, size, size), inset, edgecolor="white", alpha=1)
    ax.set(xticks=[], yticks=[])
    return "input_patch_grad", "a 64² patch of a 1411² photograph"


def fields(resnet, ax):
    values, _ = fg.receptive_field_grad(stem(resnet))(prepared(data.astronaut(), 128))
    fg.plot.fields(values[0, 5:11, 11:17], colorbar=False, ax=ax)
    return "receptive_field_grad", "36 positions of ResNet-18's stem"


def main():
    torch.manual_seed(0)
    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True).eval().requires_grad_(False)
    figure, axes = plt.subplots(1, 4, figsize=(13, 3.75), dpi=110, layout="constrained")
    for ax, panel in zip(axes, (saliency, derivative, patch, fields), strict=True):
        name, caption = panel(resnet, ax)
        ax.set_title(name, family="monospace", size=14)
        ax.set_xlabel(caption, size=11)

    path = Path(__file__).with_suffix(".png")
    figure.savefig(path)
    Image.open(path).convert("RGB").quantize(256).save(path, optimize=True)  # a palette is smaller


if __name__ == "__main__":
    main()
