"""Discovery through the real pynvml, on a C stand-in for the library."""

import contextlib
import ctypes
import json
import os
import subprocess
from pathlib import Path
from unittest import mock

import pynvml
import pytest
import torch.distributed as dist
from click.testing import CliRunner

import cuda_standin
import torch_arfuse as arfuse
from machines import CUBE_MESH, matrix, pairs, switched
from ranks import assert_same_on_every_rank, device, on_ranks
from torch_arfuse import cli
from torch_arfuse.comm import discovery
from torch_arfuse.topology import nvml
from torch_arfuse.topology.sightings import assemble
from twins import mlp

CUBE = " ".join("".join(str(b) * CUBE_MESH.nvlinks(a, b) for b in range(8)) for a in range(8))
SWITCH = " ".join(["s" * 18] * 8)
PAIRS = "1111 0000 3333 2222"
SOURCE = Path(__file__).with_name("fake_nvml.c")


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, SOURCE], check=True, timeout=60)
    return str(path)


def using(library):
    """As if the loader had found it, but undone afterwards."""
    return mock.patch.multiple(
        pynvml, nvmlLib=ctypes.CDLL(library), _nvmlGetFunctionPointer_cache={}
    )


@pytest.fixture(autouse=True)
def stand_in(library, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with using(library):
        yield


def sighting(gpu, links, host="a", **environment):
    with mock.patch.dict(os.environ, NVML_LINKS=links, **environment):
        return nvml.sight(host, f"{gpu}-abcd")


def found(links, order=None, **environment):
    order = order or range(len(links.split()))
    return assemble([sighting(gpu, links, **environment) for gpu in order])


def nvlinks(topology):
    return [[cell if "NV" in cell else "" for cell in row] for row in matrix(topology)]


def test_a_cube_mesh_in_any_order():
    assert matrix(found(CUBE)) == matrix(CUBE_MESH)
    assert [gpu.numa for gpu in found(CUBE).gpus] == [0] * 4 + [1] * 4
    assert matrix(found(CUBE, [5, 0, 3])) == matrix(CUBE_MESH.subset([5, 0, 3]))


@pytest.mark.parametrize(
    ("links", "failing"),
    [
        (SWITCH, ""),
        (SWITCH.replace("s", "h"), ""),
        (SWITCH, "nvmlDeviceGetNvLinkRemoteDeviceType"),
        (SWITCH, "nvmlDeviceGetNvLinkRemoteDeviceType nvmlDeviceGetNvLinkRemotePciInfo_v2"),
    ],
    ids=["seen", "hidden", "no type", "no far end"],
)
def test_nvswitch(links, failing):
    assert matrix(found(links, NVML_FAIL=failing)) == matrix(switched(8))


def test_bridged_pairs_a_link_that_is_down_and_pcie_only():
    assert nvlinks(found(PAIRS)) == nvlinks(pairs(4))
    assert found("1-11 0-00").link(0, 1) == "NV3"
    pcie = found(" ".join("-" * 8))
    assert matrix(pcie)[0] == ["X", "PIX", "PHB", "PHB", "SYS", "SYS", "SYS", "SYS"]
    assert len(pcie.islands) == 8


def test_containers_that_see_one_gpu_each():
    topology = assemble([sighting(gpu, PAIRS, NVML_ONLY=str(gpu)) for gpu in range(4)])
    assert matrix(topology)[0] == ["X", "NV4", "NODE", "NODE"]


def test_multi_node_nvlink():
    def job(**cliques):
        settings = {h: {"NVML_CLIQUE": c} if c else {} for h, c in cliques.items()}
        return assemble([sighting(g, SWITCH, h, **settings[h]) for h in cliques for g in (0, 1)])

    assert job(a="", b="").levels == ((0, 1), (2, 3))
    domains = job(a="1", b="1", c="2")
    assert domains.levels == domains.islands == ((0, 1, 2, 3), (4, 5))
    assert matrix(domains)[0] == ["X", "NV18", "NV18", "NV18", "NET", "NET"]


def test_mig_has_no_nvlink():
    with mock.patch.dict(os.environ, NVML_LINKS=SWITCH, NVML_MIG="1"):
        topology = assemble([nvml.sight("a", uuid) for uuid in ("0-slice", "MIG-0", "MIG-5")])
    assert matrix(topology)[0] == ["X", "PIX", "SYS"]


def test_any_one_query_may_fail():
    names = [word.partition("(")[0] for word in SOURCE.read_text().split() if word[:4] == "nvml"]
    assert len(names) > 15
    for name in names:
        links = nvlinks(found(CUBE, NVML_FAIL=name))
        assert links in (nvlinks(CUBE_MESH), [[""] * 8] * 8), name


@pytest.mark.parametrize(
    ("visible", "islands"),
    [
        (None, [[0, 1], [2, 3]]),
        ("2,0,3", [[0, 2], [1]]),
        ("GPU-1-abcd,GPU-3,GPU-0-ab", [[0, 2], [1]]),
        ("0,9,1", [[0]]),
        ("MIG-0,MIG-1", [[0], [1]]),
        ("", []),
    ],
)
def test_the_command_shows_the_visible_gpus(visible, islands):
    environment = {"NVML_LINKS": PAIRS, "CUDA_VISIBLE_DEVICES": visible}
    result = CliRunner().invoke(cli.main, ["topo", "--json"], env=environment)
    assert json.loads(result.stdout)["islands"] == islands


def test_the_command_without_nvml():
    result = CliRunner().invoke(cli.main, ["topo"], env={"NVML_FAIL": "nvmlInitWithFlags"})
    assert result.exit_code == 0 and "hosts alone" in result.stdout


@on_ranks(3)
def test_ranks_build_one_matrix(library):
    uuid = f"{(3, 0, 2)[dist.get_rank()]}-abcd"
    with (
        using(library),
        mock.patch.dict(os.environ, NVML_LINKS=PAIRS),
        mock.patch.object(discovery, "_uuid_of", return_value=uuid),
    ):
        fusion = arfuse.FusedDDP(mlp()).fusion
    assert_same_on_every_rank(fusion.topology)
    assert fusion.topology.islands == ((0, 2), (1,))


@pytest.mark.gpu
@on_ranks(2, gpu=True)
def test_nvml_finds_each_ranks_gpu(library):
    with contextlib.ExitStack() as stack:
        if cuda_standin.is_active():  # on a GPU, this tests the real library
            stack.enter_context(using(library))
            stack.enter_context(mock.patch.dict(os.environ, NVML_LINKS=PAIRS))
        seen = discovery._sight(device())
    assert bool(seen.bus) == (device().type == "cuda")
