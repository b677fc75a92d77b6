"""A soft silhouette renderer of a mesh, written as its authors would: for reverse mode only."""

from __future__ import annotations

import numpy as np
import torch
import trimesh
from torch import Tensor
from torch.autograd.function import once_differentiable


class Union(torch.autograd.Function):
    """`1 - Π(1 - p)` over the first axis."""

    @staticmethod
    def forward(ctx, p: Tensor) -> Tensor:
        empty = (1 - p).prod(0)
        ctx.save_for_backward(p, empty)
        return 1 - empty

    @staticmethod
    @once_differentiable
    def backward(ctx, grad: Tensor) -> Tensor:
        p, empty = ctx.saved_tensors
        return grad * empty / (1 - p)


class Silhouette:
    """Two overlapping icosahedra, posed by a rotation vector and a shift, and deformed."""

    def __init__(self, device: torch.device, size: int = 12, shapes: int = 50) -> None:
        near = trimesh.creation.icosahedron().apply_scale(0.4).apply_translation([0.2, 0.1, 0.6])
        mesh = trimesh.util.concatenate(near, trimesh.creation.icosahedron().apply_scale(0.6))
        self.faces = np.array(mesh.faces)
        self.vertices = torch.tensor(np.array(mesh.vertices), device=device)
        blends = np.random.default_rng(0).normal(0, 0.02, (*mesh.vertices.shape, shapes))
        self.blends = torch.tensor(blends, device=device)
        axis = torch.linspace(-1, 1, size, dtype=torch.float64, device=device)
        self.pixels, self.size, self.calls = torch.cartesian_prod(axis, axis), size, 0

    def __call__(self, pose: Tensor, shape: Tensor) -> Tensor:
        self.calls += 1
        skew = pose.new_zeros(3, 3)
        skew[2, 1], skew[0, 2], skew[1, 0] = pose[:3]
        points = (self.vertices + self.blends @ shape) @ (skew - skew.T).matrix_exp().T + pose[3:]
        if points[:, 2].max() > 3:
            raise ValueError("the mesh is behind the camera")
        with torch.no_grad():
            seen = self.visible(points.detach().cpu().numpy())
            focal = 3 - points[:, 2].mean()
        corners = (focal * points[:, :2] / (3 - points[:, 2:]))[torch.as_tensor(self.faces[seen])]
        edges = corners.roll(-1, 1) - corners
        inward = torch.stack([-edges[..., 1], edges[..., 0]], -1) / edges.norm(dim=-1, keepdim=True)
        depth = ((self.pixels - corners[:, :, None]) * inward[:, :, None]).sum(-1).amin(1)
        return Union.apply(torch.sigmoid(8 * depth)).view(self.size, self.size)

    def visible(self, points: np.ndarray) -> np.ndarray:
        """The faces that look at the camera with no other face before their centre."""
        mesh = trimesh.Trimesh(points, self.faces, process=False)
        front = np.flatnonzero(mesh.face_normals[:, 2] > 0.05)
        triangles, normals = mesh.triangles[front], mesh.face_normals[front]
        up = np.tile([0.0, 0.0, 1.0], (len(front), 1))
        seen = []
        for face, centre in zip(front, mesh.triangles_center[front], strict=True):
            origins = np.tile(centre, (len(front), 1))
            hits, valid = trimesh.intersections.planes_lines(triangles[:, 0], normals, origins, up)
            inside = (trimesh.triangles.points_to_barycentric(triangles[valid], hits) > 0).all(1)
            if not (inside & (hits[:, 2] > centre[2] + 1e-6)).any():
                seen.append(face)
        return np.array(seen)
