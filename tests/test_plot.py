import math
import subprocess
import sys

import pytest
import torch
from matplotlib import pyplot
from matplotlib.figure import Figure
from torch import nn

import functional_grads as fg

PICTURES = {
    "signed_map": lambda make, **kw: fg.plot.signed_map(make(3, 6, 7), make(3, 6, 7), **kw),
    "heatmap": lambda make, **kw: fg.plot.heatmap(make(2, 3, 5), make(3, 6, 7), **kw),
    "fields": lambda make, **kw: fg.plot.fields(make(2, 3, 1, 4, 4), **kw),
    "layer_norms": lambda make, **kw: fg.plot.layer_norms({"a.w": make(5), "b": make(5)}, **kw),
    "gram": lambda make, **kw: fg.plot.gram(make(4, 4), make(4), cosine=True, **kw),
}


@pytest.fixture
def ax():
    return Figure(figsize=(2, 2), dpi=50).subplots()


def drawn(ax):
    return torch.tensor(ax.images[-1].get_array().filled(math.nan))


@pytest.mark.parametrize("name", fg.plot.__all__)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_draws_any_tensor_on_the_given_axes(name, dtype, device, ax, tmp_path):
    def make(*shape):
        return torch.rand(shape, dtype=dtype, device=device, requires_grad=True)

    figures = pyplot.get_fignums()
    assert PICTURES[name](make, ax=ax) is ax
    assert ax.has_data() and pyplot.get_fignums() == figures
    ax.figure.savefig(tmp_path / "picture.png")


@pytest.mark.parametrize("name", fg.plot.__all__)
def test_makes_a_new_figure_without_axes(name):
    first, second = (PICTURES[name](torch.rand).figure for _ in range(2))
    assert first is not second
    pyplot.close(first)
    pyplot.close(second)


@pytest.mark.parametrize("name", fg.plot.__all__)
@pytest.mark.parametrize("value", [0.0, math.nan, math.inf])
def test_degenerate_values_draw_without_a_warning(name, value, ax, tmp_path, recwarn):
    def make(*shape):
        return torch.ones(4) if shape == (4,) else torch.full(shape, value)

    PICTURES[name](make, ax=ax).figure.savefig(tmp_path / "picture.png")
    assert not [str(warning.message) for warning in recwarn]


def test_importing_the_package_leaves_matplotlib_alone():
    code = "import sys, functional_grads as fg; fg.plot.gram; sys.exit('matplotlib' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", fg.plot.__all__)
def test_missing_matplotlib_says_what_to_install(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    with pytest.raises(ImportError, match=f"plot.{name}.*pip install matplotlib"):
        PICTURES[name](torch.rand)


def test_signed_map_sums_channels_on_a_centred_scale(ax):
    values = torch.rand(1, 3, 5, 6)
    fg.plot.signed_map(values, ax=ax)
    torch.testing.assert_close(drawn(ax), values[0].sum(0))
    peak = values[0].sum(0).max().item()
    assert ax.images[-1].get_clim() == pytest.approx((-peak, peak))


def test_positive_is_red_and_negative_is_blue(ax):
    image = fg.plot.signed_map(torch.tensor([[2.0, -2.0]]), ax=ax).images[0]
    positive, negative = image.to_rgba(image.get_array())[0]
    assert positive[0] > positive[2] and negative[2] > negative[0]


def test_default_scale_ignores_zeros_and_a_rare_peak(ax):
    values = torch.zeros(1000, 1000)
    values[0], values[0, 0], values[1, 0] = -2, 1e6, math.nan
    assert fg.plot.signed_map(values, ax=ax).images[0].get_clim() == (-2, 2)
    assert ax.images[0].colorbar.extend == "both"


def test_limit_and_colorbar(ax):
    fg.plot.signed_map(torch.randn(4, 4), limit=torch.tensor(3.0), colorbar=False, ax=ax)
    assert ax.images[0].get_clim() == (-3, 3) and ax.figure.axes == [ax]


def test_the_image_shows_through_zeros(ax):
    values, image = torch.tensor([[0.0, -1.0]]), torch.tensor([[10, 200]], dtype=torch.uint8)
    under, over = fg.plot.signed_map(values, image.numpy(), ax=ax).images
    assert under.get_array().tolist() == [[10, 200]]
    assert over.get_alpha().tolist() == [[0, 1]]


@pytest.mark.parametrize(("least", "low"), [(0.0, 0), (1.0, 0), (4.0, 4), (5.0, 0)])
def test_heatmap_uses_most_of_its_scale(least, low, ax):
    values = torch.linspace(least, 5, 30).view(5, 6)
    fg.plot.heatmap(values, ax=ax)
    torch.testing.assert_close(drawn(ax), values)
    assert ax.images[0].get_clim() == (low, 5)


def test_heatmap_lays_a_coarse_map_over_its_image(ax):
    values = torch.zeros(1, 14, 14)
    values[0, 3, 10], values[0, 0, 0] = 1, -1e-9
    under, over = fg.plot.heatmap(values, torch.rand(1, 3, 70, 42), ax=ax).images
    assert under.get_extent() == over.get_extent() and 0 < over.get_alpha() < 1
    assert divmod(drawn(ax).argmax().item(), 42) == (3 * 5 + 2, 10 * 3 + 1)


def test_fields_thins_a_large_grid_and_names_the_positions(ax):
    values = torch.randn(56, 3, 1, 5, 5)
    mosaic = drawn(fg.plot.fields(values, ax=ax))
    rows = [int(tick.get_text()) for tick in ax.get_yticklabels()]
    assert rows == list(range(3, 56, 7)) and mosaic.shape == (8 * 6 - 1, 3 * 6 - 1)
    torch.testing.assert_close(mosaic[12:17, 6:11], values[rows[2], 1, 0])
    assert ax.get_yticks()[2] == 14
    assert len(fg.plot.fields(torch.randn(9, 9, 1, 43, 43), ax=ax).get_xticks()) == 4


def test_fields_puts_each_position_in_its_tile(ax):
    model = nn.Sequential(nn.Conv2d(2, 3, (3, 4), stride=2), nn.Tanh())
    result = fg.receptive_field_grad(model)(torch.randn(1, 2, 5, 8))
    mosaic = drawn(fg.plot.fields(result, ax=ax))
    assert mosaic.shape == (2 * 4 - 1, 3 * 5 - 1)
    torch.testing.assert_close(mosaic[4:7, 10:14], result.values[0, 1, 2].sum(0).detach())
    assert mosaic[3].isnan().all() and mosaic[:, 4].isnan().all()


@pytest.mark.parametrize(
    ("depth", "names", "medians"),
    [(None, ["a.0", "a.1", "scale"], [10, 24, 2]), (1, ["a", "scale"], [26, 2])],
)
def test_layer_norms_merges_by_name(depth, names, medians, ax):
    rows = torch.tensor([1.0, 2.0, 9.0])
    norms = {"a.0.weight": 3 * rows, "a.0.bias": 4 * rows, "a.1.weight": 12 * rows, "scale": rows}
    median, *samples = fg.plot.layer_norms(norms, depth=depth, ax=ax).lines
    assert [tick.get_text() for tick in ax.get_xticklabels()] == names
    assert median.get_ydata().tolist() == medians
    assert [line.get_ydata()[-1] for line in samples] == rows.tolist()


def test_layer_norms_compares_groups_and_thins_many_rows(ax):
    for label in ("clean", "noisy"):
        fg.plot.layer_norms({"w": torch.rand(30, 40)}, label=label, ax=ax)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["clean", "noisy"]
    assert len(ax.lines) == 2 * 201 and len({line.get_color() for line in ax.lines}) == 2


def test_gram_sorts_by_label_and_takes_cosines(ax):
    rows = torch.randn(4, 6)
    fg.plot.gram(rows @ rows.T, ["dog", "cat", "dog", "ant"], cosine=True, ax=ax)
    units = nn.functional.normalize(rows[[3, 1, 0, 2]])
    torch.testing.assert_close(drawn(ax), units @ units.T)
    assert [tick.get_text() for tick in ax.get_yticklabels()] == ["ant", "cat", "dog"]
    assert ax.get_yticks().tolist() == [0, 1, 2.5]


def test_gram_takes_two_sets_of_rows(ax):
    matrix = torch.randn(5, 2)
    torch.testing.assert_close(drawn(fg.plot.gram(matrix, ax=ax)), matrix)


ones = torch.ones
MISTAKES = [
    (ValueError, r"values\[0\]", lambda: fg.plot.signed_map(ones(2, 3, 8, 8))),
    (ValueError, r"not \(H, W\)", lambda: fg.plot.signed_map(ones(8))),
    (ValueError, "`image`.*channels first", lambda: fg.plot.signed_map(ones(8, 8), ones(8, 8, 3))),
    (ValueError, "crop the image", lambda: fg.plot.signed_map(ones(8, 8), ones(3, 9, 9))),
    (ValueError, "nothing to draw", lambda: fg.plot.signed_map(ones(0, 8))),
    (ValueError, "`limit` is 0", lambda: fg.plot.signed_map(ones(8, 8), limit=0)),
    (TypeError, "`values` is a dict", lambda: fg.plot.signed_map({"w": ones(8, 8)})),
    (TypeError, "complex", lambda: fg.plot.signed_map(ones(8, 8) * 1j)),
    (TypeError, "`ax` is a Figure", lambda: fg.plot.signed_map(ones(8, 8), ax=Figure())),
    (ValueError, "negative.*signed_map", lambda: fg.plot.heatmap(torch.eye(8) - 0.1)),
    (ValueError, "map first", lambda: fg.plot.heatmap(ones(3, 32, 32), ones(8, 8))),
    (ValueError, "one image", lambda: fg.plot.fields(ones(2, 4, 4, 3, 5, 5))),
    (TypeError, "per_leaf=True", lambda: fg.plot.layer_norms(ones(8))),
    (ValueError, "has the shape", lambda: fg.plot.layer_norms({"w": ones(8, 2), "b": ones(8)})),
    (ValueError, "negative", lambda: fg.plot.layer_norms({"w": -ones(8)})),
    (ValueError, "`depth` is 0", lambda: fg.plot.layer_norms({"w": ones(8)}, depth=0)),
    (ValueError, r"not \(N, N\)", lambda: fg.plot.gram(ones(2, 2, 2))),
    (ValueError, "same rows", lambda: fg.plot.gram(ones(2, 3), cosine=True)),
    (ValueError, "3 labels", lambda: fg.plot.gram(ones(3, 3), [0, 1])),
    (ValueError, "3 labels", lambda: fg.plot.gram(ones(3, 3), torch.eye(3))),
]


@pytest.mark.parametrize(("kind", "message", "mistake"), MISTAKES)
def test_mistakes_are_explained_before_a_figure_is_made(kind, message, mistake):
    figures = pyplot.get_fignums()
    with pytest.raises(kind, match=message):
        mistake()
    assert pyplot.get_fignums() == figures
