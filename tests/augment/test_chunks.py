"""A list with very different image sizes is processed in chunks, which bounds its buffers."""

import math

import pytest
import torch

import regkernels as rk
from regkernels import augment as A
from regkernels.augment import chunks, lowering, planning
from regkernels.reference.transform_params import Size

pytestmark = pytest.mark.gpu_kernels("triton")


def lower_stages(stages, sizes):
    plan = planning.plan_pipeline(A.Compose(stages).stages, torch.uint8, 3, False)
    return lowering.lower_pipeline(plan, [Size(*size) for size in sizes], torch.clone).programs


@pytest.mark.parametrize("stage", [A.ElasticTransform(), A.RandomEqualize()], ids=lambda s: s.name)
@pytest.mark.parametrize("index", [0, 100, 255])
def test_buffers_are_proportional_to_the_sum_of_the_sizes(stage, index):
    sizes = [(375, 500)] * 255
    sizes.insert(index, (3000, 4000))
    programs = lower_stages([stage, A.Resize((8, 8))], sizes)
    buffer_pixels = sum(
        len(program.slots) * max(map(math.prod, [program.field_size, *program.pass_sizes]))
        for program in programs
    )
    assert 1 <= buffer_pixels / sum(map(math.prod, sizes)) <= 4 and len(programs) <= 3
    assert len(lower_stages([A.Resize((8, 8)), stage], sizes)) == 1


@pytest.mark.parametrize(
    "ending, options",
    [
        ([A.Cutout(3), A.CutMix(per_sample=True)], {"mask_fill": 255}),
        ([A.Pad(1, 200), A.CutMix()], {}),
        ([], {"memory_format": torch.channels_last}),
    ],
    ids=["mask_fill", "stage_fills", "channels_last"],
)
def test_chunks_do_not_change_the_result(backend, monkeypatch, ending, options):
    if backend.interpreted and "mask_fill" not in options:
        pytest.skip("one row is enough for the slow interpreter")
    geometry = [A.ElasticTransform(9, 1), A.RandomResizedCrop(6), A.RandomHorizontalFlip()]
    stages, sizes = [*geometry, *ending], [(5, 6), (20, 17), (6, 5)]
    images = [torch.randint(256, (3, *size), device=backend.device).byte() for size in sizes]
    masks, pipeline = [image[0].long() for image in images], A.Compose(stages, **options)
    expected = pipeline(images, mask=masks, key=backend.key())
    monkeypatch.setattr(chunks, "_MAX_UNSPLIT_PIXELS", 0)
    monkeypatch.setattr(chunks, "_MAX_PADDING_FACTOR", 1)
    assert len(lower_stages(stages, sizes)) == 3
    actual = pipeline(images, mask=masks, key=backend.key())
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)


def test_one_large_image_does_not_inflate_the_elastic_fields():
    """With every field padded to the largest size, this call would allocate 32 GB."""
    images = [torch.zeros(1, 8, 8, dtype=torch.uint8)] * 3999
    images.insert(7, torch.ones(1, 1000, 1000, dtype=torch.uint8))
    pipeline = A.Compose([A.ElasticTransform(0.0, 1.0), A.Resize((4, 4))])
    out = pipeline(images, key=rk.new_key(0)).x
    assert out.sum() == 16 and out[7].all()
