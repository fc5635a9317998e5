import torch
import torch.nn.functional as F
from torchvision import tv_tensors
from torchvision.transforms.v2.functional import convert_bounding_box_format

import regkernels as rk
from regkernels.augment import lowering, planning
from regkernels.ops import transform_params
from regkernels.reference.transform_params import Size

TO_FLOAT = rk.augment.ToDtype(torch.float32, scale=True)


def make_smooth_images(*shape, dtype=torch.float32, grid_size=4):
    """Returns low-frequency images, on which interpolating once or twice gives similar results."""
    coarse = torch.rand(1, torch.Size(shape[:-2]).numel(), grid_size, grid_size)
    x = F.interpolate(coarse, shape[-2:], mode="bicubic").clamp(0, 1).view(shape)
    return (x * 255).round().byte() if dtype == torch.uint8 else x.to(dtype)


def to_interleaved(x):
    return x.movedim(-3, -1).contiguous().movedim(-1, -3)


def sample_transform_params(stages, size, sample_count, key=None, dtype=torch.float32):
    """Returns the transform parameters that a pipeline samples for `key`."""
    key = rk.new_key(0) if key is None else key
    plan = planning.plan_pipeline(rk.augment.Compose(stages).stages, dtype, 3, False)
    lowered = lowering.lower_pipeline(plan, [Size(*size)], lambda table: table.to(key.device))
    (program,) = lowered.programs
    images = transform_params.Samples(torch.empty(sample_count, 1, 3, 0, 0))
    return transform_params.sample_params(program, key, images, plan.batch_config).transforms


def assert_close_except_outliers(actual, expected, atol, max_outlier_fraction=0.0):
    """Allows for outliers: pixels that rounding moves across an edge or a threshold."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    errors = (actual.cpu().double() - expected.double()).abs()
    assert (~(errors <= atol)).double().mean() <= max_outlier_fraction, errors.max()


def make_boxes(count, size, box_format="XYXY", clamping_mode="soft"):
    corners = (torch.rand(count, 2, 2) * torch.tensor(size[::-1])).sort(dim=1).values
    boxes = tv_tensors.BoundingBoxes(
        corners.flatten(1), format="XYXY", canvas_size=size, clamping_mode=clamping_mode
    )
    return convert_bounding_box_format(boxes, new_format=box_format)


def make_instances(count, size):
    """Returns boxes with integer coordinates, and a mask that is 1 inside each."""
    boxes = make_boxes(count, size)
    boxes[:, :2].floor_(), boxes[:, 2:].ceil_()
    masks = torch.zeros(count, *size, dtype=torch.uint8)
    for mask, (left, top, right, bottom) in zip(masks, boxes.long().tolist(), strict=True):
        mask[top:bottom, left:right] = 1
    return boxes, tv_tensors.Mask(masks)
