"""What each release offered is still there, and what it wrote still runs. See README.md."""

import json
from pathlib import Path

import pytest
import yaml
from support.surface import breaks, read_surface

import stagewise

RELEASES = sorted((Path(__file__).parent / "releases").iterdir())
WRITTEN = [
    pytest.param(release / file, case, id=f"{release.name}/{file}")
    for release in RELEASES
    for file, case in yaml.safe_load((release / "results.yaml").read_text()).items()
]


@pytest.fixture(scope="module")
def surface():
    return read_surface()


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_the_public_surface_is_kept(release, surface):
    assert breaks(json.loads((release / "surface.json").read_text()), surface) == []


@pytest.mark.parametrize("mode", ["serial", "parallel"])
@pytest.mark.parametrize(("file", "case"), WRITTEN)
def test_a_written_file_gives_the_right_values(file, case, mode):
    with stagewise.Pipeline(file, mode=mode) as pipeline:
        outputs = pipeline.infer(case["inputs"])
    assert {name: outputs[name].tolist() for name in case["outputs"]} == case["outputs"]
