"""Symbolic traces give the same options as running a stage's Python code, with bounded caches."""

import math
import random
import sys

import pytest
import timm.data
import torch

import regkernels as rk
from regkernels import augment as A
from regkernels.augment import call, lowering, planning, templates
from regkernels.reference.transform_params import Size, flatten_record

STAGES = [
    A.RandomResizedCrop(9),
    A.Resize(33, max_size=70),
    A.CenterCrop((41, 20)),
    A.RandomCrop(50, (1, 2), pad_if_needed=True),
    A.RandomAffine(10, (0.1, 0.2)),
    A.RandomPerspective(),
    A.RandomApply([A.RandomVerticalFlip(), A.ColorJitter(0.1, 0.2)]),
    A.RandAugment(1),
]


def make_sizes(count, max_side):
    generator = random.Random(max_side)
    return [
        Size(generator.randint(8, max_side), generator.randint(8, max_side)) for _ in range(count)
    ]


class SquareRootCrop(A.CenterCrop):
    """Uses operations that require a concrete size."""

    def _build_steps(self, size, pixel_format):
        side = int(math.sqrt(size.height)) + [1, 2, 3][size.width % 3] + hash(size.width) % 2
        return A.CenterCrop(side).lower(size, pixel_format)


@pytest.mark.parametrize("stage", [*STAGES, SquareRootCrop(1)], ids=lambda stage: stage.name)
def test_traces_equal_direct_lowering(stage):
    (bound,) = planning.plan_pipeline((stage,), torch.uint8, 3, False).pixel_stages
    template = templates.StageTemplate(bound, 3)
    for size in [Size(1, 1), Size(50, 50), *make_sizes(80, 120)]:
        steps = stage.lower(size, bound.input_format)
        expected = [flatten_record(option) for step in steps for option in step.options]
        assert template.compute_all_options(torch.tensor([size]).double()).tolist() == expected
    assert len(template._traces) <= (64 if isinstance(stage, SquareRootCrop) else 16)


def test_host_makes_the_same_choices_as_the_kernel(device):
    stages = [
        A.TrivialAugmentWide(),
        A.AutoAugment(),
        A.ColorJitter(0.4, 0.4, 0.4),
        A.Resize((6, 6)),
    ]
    images = [torch.rand(3, *size, device=device) for size in make_sizes(2, 20)]
    pipeline, key = A.Compose(stages), rk.new_key(0, device=device)
    actual = pipeline(images * 8, key=key).x
    for index, image in enumerate(images):
        assert torch.equal(actual[index::2], pipeline([image] * 16, key=key).x[index::2])


@pytest.mark.parametrize(
    "build",
    [
        lambda: [A.Resize(10), A.CenterCrop(8)],
        lambda: [A.TrivialAugmentWide(), A.RandomResize(8, 12), A.RandomCrop(8)],
        lambda: timm.data.create_transform(8, is_training=True, auto_augment="rand-m9-mstd0.5"),
    ],
    ids=["evaluation", "random_size", "timm"],
)
def test_python_calls_do_not_depend_on_the_number_of_images(build):
    def count_calls(sizes):
        images, calls = [torch.zeros(3, *size, dtype=torch.uint8) for size in sizes], []
        sys.setprofile(lambda frame, event, _: calls.append(event))
        try:
            pipeline(images)
        finally:
            sys.setprofile(None)
        return len(calls)

    pipeline = A.Compose(build())
    count_calls(make_sizes(256, 40))
    assert count_calls(make_sizes(256, 41)) < count_calls(make_sizes(16, 42)) + 100


def test_caches_are_bounded_in_bytes():
    pipeline = A.Compose([A.TrivialAugmentWide(), A.Resize((4, 4))])
    for height in range(8, 108):
        pipeline(torch.zeros(1, 1, height, 8))
    for cache in call._uniform_size_cache, lowering._shared_options_cache:
        assert cache.max_bytes / 2 < cache.byte_count <= cache.max_bytes <= 16 << 20
