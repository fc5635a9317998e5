"""Box ops infer the spatial axes only from an unambiguous input."""

import pytest
import torch

import regkernels as rk

from ..support.tensors import make_random_tensor, parametrize, to_layout

tv_tensors = pytest.importorskip("torchvision.tv_tensors")

KEY = rk.new_key(3)
OPS = {
    "cutout": lambda x, **options: rk.cutout(x, 5, key=KEY, **options),
    "erase": lambda x, **options: rk.random_erase(x, 1.0, key=KEY, **options),
    "cutmix": lambda x, **options: rk.cutmix(x, 9.0, per_sample=True, key=KEY, **options).x,
}
LAYERS = [rk.nn.Cutout(4), rk.nn.RandomErasing(), rk.nn.CutMix()]


@parametrize("op", OPS)
@parametrize("shape", [(3, 32, 32), (2, 8, 3, 16, 16), (8, 32, 32, 3)])
def test_ambiguous_shape_raises(op, shape):
    with pytest.raises(ValueError, match="spatial_dims"):
        OPS[op](torch.ones(shape))


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)
def test_layers_accept_spatial_dims(layer, monkeypatch):
    x = torch.ones(3, 32, 32)
    with pytest.raises(ValueError, match="spatial_dims"):
        layer(x)
    monkeypatch.setattr(layer, "spatial_dims", 2)
    with pytest.raises(ValueError, match="N, C and 2 spatial"):
        layer(x)
    layer.spatial_dims = 1
    out = layer(x)
    assert getattr(out, "x", out).shape == x.shape


def test_per_axis_size_implies_spatial_dims():
    x = torch.ones(4, 3, 50)
    assert torch.equal(rk.cutout(x, (5,), key=KEY), OPS["cutout"](x, spatial_dims=1))


@parametrize("op", OPS)
@parametrize("layout", ["contiguous", "reversed"])
@parametrize("inplace", [False, True])
def test_frames_of_a_sample_share_boxes(op, layout, inplace):
    video = make_random_tensor((4, 5, 3, 12, 16)).requires_grad_()
    frames = torch.stack([OPS[op](frame) for frame in video.unbind(1)], dim=1)
    x = to_layout(video, layout)
    out = OPS[op](x, spatial_dims=2, inplace=inplace)
    assert torch.equal(out, frames) and not torch.equal(out, video) and (out is x) == inplace
    assert torch.equal(*(torch.autograd.grad(y, video, video)[0] for y in (out, frames)))


def test_video_is_filled_per_channel():
    out = OPS["erase"](tv_tensors.Video(torch.zeros(2, 4, 3, 9, 9)), fill=(1, 2, 3))
    assert (out.amax(dim=(3, 4)) == torch.tensor([1, 2, 3])).all()


@parametrize("op", OPS)
@parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    "tv_type, shape",
    [("Image", (4, 3, 12, 16)), ("Video", (4, 5, 3, 12, 16)), ("Image", (4, 12, 16, 3))],
)
def test_tv_tensor_type_sets_axes_and_is_preserved(op, inplace, tv_type, shape):
    plain, tv_type = make_random_tensor(shape), getattr(tv_tensors, tv_type)
    out = OPS[op](tv_type(plain.clone()), inplace=inplace)
    assert type(out) is tv_type and torch.equal(out, OPS[op](plain, spatial_dims=2))


@pytest.mark.parametrize("tv_type, shape", [("Image", (3, 12, 16)), ("Video", (5, 3, 12, 16))])
def test_unbatched_image_or_video_is_one_sample(tv_type, shape):
    plain = make_random_tensor(shape)
    unbatched = getattr(tv_tensors, tv_type)(plain)
    for op in OPS["cutout"], OPS["erase"]:
        assert type(op(unbatched)) is type(unbatched)
        assert torch.equal(op(unbatched), op(plain[None], spatial_dims=2)[0])
    for op in rk.cutmix, rk.mixup, rk.nn.BatchAugment():
        with pytest.raises(ValueError, match="must be a batch"):
            op(unbatched)


def test_mask_type_is_preserved_and_bounding_boxes_raise():
    x, mask = torch.arange(4.0).view(4, 1, 1, 1).expand(4, 3, 8, 8), torch.arange(4)
    mixed = rk.cutmix(x, mask=tv_tensors.Mask(mask.view(4, 1, 1).expand(4, 8, 8)))
    assert type(mixed.mask) is tv_tensors.Mask and torch.equal(mixed.mask, mixed.x[:, 0].long())
    boxes = tv_tensors.BoundingBoxes(torch.ones(3, 4), format="XYXY", canvas_size=(8, 8))
    with pytest.raises(TypeError, match="must be a tensor, Image, Video or Mask"):
        rk.mixup(boxes)


def test_batch_augment_rejects_nhwc_shape():
    x = torch.zeros(8, 32, 32, 3, dtype=torch.uint8)
    with pytest.raises(ValueError, match="looks like N, H, W, C"):
        rk.nn.BatchAugment(0.5, 0.25)(x)
    assert rk.nn.BatchAugment([0.5] * 32, 0.25)(x).x.shape == x.shape


def test_batch_augment_attribute_assignment_takes_effect():
    augment, x = rk.nn.BatchAugment(mixup_alpha=9.0), make_random_tensor((4, 3, 8, 8))
    assert not torch.equal(augment(x).x, x)
    augment.mix_prob = 0
    assert torch.equal(augment(x).x, x)
    augment.flip, augment.memory_format = 1.0, torch.channels_last
    assert torch.equal(augment(x).x, x.flip(3)) and augment(x).x.stride(1) == 1
    augment.flip = 2
    with pytest.raises(ValueError, match="flip must be between"):
        augment(x)


@parametrize("extents", [(80, 3000), (3000, 8), (2, 5, 900)])
def test_erased_fraction_at_extreme_aspect_ratios(extents):
    x = torch.ones(60, 1, *extents, dtype=torch.uint8)
    erased = 1 - rk.random_erase(x, 1.0, (0.2, 0.2), spatial_dims=len(extents)).flatten(
        1
    ).float().mean(1)
    # A side shorter than the input's extent is rounded by at most half a pixel.
    depth_error = 0.5 / (0.2 ** (1 / 3) * extents[0]) if len(extents) == 3 else 0
    assert ((erased / 0.2 - 1).abs() <= depth_error + 0.01).all()
