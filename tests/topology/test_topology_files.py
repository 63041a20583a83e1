import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from machines import CUBE_MESH, MACHINES, matrix
from torch_arfuse import cli
from torch_arfuse.topology import TopologyError, load

SAMPLES = Path(__file__).parents[3] / "shared" / "topologies"
TEXT = (
    "\tGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\n"
    "GPU0\t X \tNV12\tSYS\tPIX\t0-23,48-71\t0\t\tN/A\n"
    "GPU1\tNV12\t X \tPHB\tSYS\t0-23,48-71\t0\t\tN/A\n"
    "GPU2\tSYS\tPHB\t X \tSYS\t24-47\t1\t\tN/A\n"
    "NIC0\tPIX\tSYS\tSYS\t X \n\nLegend:\n\n  X    = Self\n  NV#  = A bonded set of # NVLinks\n"
)
XML = """<system version="1"><cpu numaid="0"><pci busid="0000:01:00.0">
<pci busid="0000:03:00.0"><gpu dev="1"><nvlink target="0000:0A:00.0" count="12" tclass="0x030200"/>
<nvlink target="0000:77:00.0" count="2" tclass="0x030200"/></gpu></pci>
<pci busid="0000:0a:00.0"><gpu dev="0"><nvlink target="0000:03:00.0" count="12" tclass="0x030200"/>
</gpu></pci></pci><pci busid="0000:04:00.0"><gpu dev="2"/></pci></cpu></system>"""

P2P = (
    " \tGPU0\tGPU1\tGPU2\t\n GPU0\tX\tOK\tGNS\t\n GPU1\tOK\tX\tNS\t\n GPU2\tCNS\tNS\tX\t\n\n"
    "Legend:\n\n  X    = Self\n  OK   = Status Ok\n  GNS  = GPU not supported\n"
)
LOG = "node0:12:34 [0] NCCL INFO Bootstrap : Using eth0:10.0.0.1<0> & <ib0>\n"
OTHER_OUTPUT = {
    "-p2p r": f"me@box:~$ nvidia-smi topo -p2p r\n{P2P}",
    "-p2p r, w and n": P2P + P2P.replace("OK", "TNS") + P2P.replace("OK", "DR").replace("GNS", "U"),
    "-p2p of more GPUs": "GPU0 GPU1 GPU2 GPU3\nGPU0 X OK OK OK\nGPU1 OK X OK OK\n",
    "-p2p on one line": " ".join(P2P.split()) + " ",
    "-mp": "$ nvidia-smi topo -mp\n" + TEXT.replace("NV12", "PIX"),
    "drives": "\tNVMe0\tNVMe1\nGPU0\tPHB\tSYS\nGPU1\tPHB\tSYS\nGPU2\tSYS\tPIX\n",
    "nvidia-smi": "| GPU  Name  Persistence-M |\n|===|\n|   0  NVIDIA A100  On | 0MiB |\n",
    "-L and nvlink -s": "GPU 0: NVIDIA A100 (UUID: GPU-0a1b)\n\t Link 0: 25 GB/s\n",
    "collect_env": "NUMA node(s): 2\nNUMA node0 CPU(s): 0-23\nGPU Topology:\n",
    "sentences": "GPU0 Xid 79 again. Are GPU0 GPU1 close? GPU2 SYS only, GPU1 NODE_RANK=0.\n",
    "a chat template": "prompt: <system>Be brief.</system>\n",
    "NCCL's log": LOG,
}


def by_line(change):
    return "\n".join(map(change, TEXT.splitlines()))


PASTES = {
    "spaces": TEXT.expandtabs(),
    "one space": by_line(lambda line: " ".join(line.split())),
    "no-break spaces": TEXT.replace("\t", "\xa0\xa0"),
    "one line": " ".join(TEXT.split()),
    "wrapped": TEXT.replace("NV12\t", "NV12\n"),
    "glued": TEXT.replace("GPU0\tGPU1\tGPU2\t", "GPU0GPU1GPU2").replace("SYS\tP", "SYSP"),
    "colours": TEXT.replace("\tGPU0", "\t\x1b[4mGPU0").replace("ID\n", "ID\x1b[0m\n"),
    "colours with no escape": TEXT.replace("\tGPU0", "\t[4mGPU0"),
    "a chat": f"On GPU0 I get:\n```\n$ nvidia-smi topo -m\n{TEXT}```\nWhy is GPU2 slow?",
    "quoted": by_line(lambda line: f"> {line}"),
    "a log": by_line(lambda line: f"[node3] 12:00:01 {line}"),
    "markdown": by_line(lambda line: "| " + line.replace("\t", " | ") + " |"),
    "twice": TEXT + TEXT,
    "twice, once with no header": TEXT.partition("\n")[2] + TEXT,
    "with its XML": TEXT + XML,
    "a log inside": by_line(lambda line: f"{line}\n{LOG}"),
    "windows": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "a mark": TEXT.encode("utf-8-sig"),
    "latin-1": f"café\n{TEXT}".encode("latin-1"),
}


def loaded(folder, content):
    (path := folder / "topo").write_bytes(content.encode() if isinstance(content, str) else content)
    return load(path)


def test_every_sample():
    if not SAMPLES.exists():
        pytest.skip("the sample files are absent")
    for name, islands in json.loads((SAMPLES / "islands.json").read_bytes()).items():
        result = CliRunner().invoke(cli.main, ["topo", str(SAMPLES / name), "--json"])
        assert json.loads(result.stdout)["islands"] == islands, name


def test_a_clean_file(tmp_path):
    topology = loaded(tmp_path, TEXT)
    assert matrix(topology) == [["X", "NV12", "SYS"], ["NV12", "X", "PHB"], ["SYS", "PHB", "X"]]
    assert [gpu.numa for gpu in topology.gpus] == [0, 0, 1]
    assert matrix(loaded(tmp_path, TEXT.partition("\n")[2])) == matrix(topology)


@pytest.mark.parametrize("paste", PASTES)
def test_a_paste_gives_the_same(tmp_path, paste):
    assert loaded(tmp_path, PASTES[paste]) == loaded(tmp_path, TEXT)


@pytest.mark.parametrize("other", OTHER_OUTPUT)
@pytest.mark.parametrize(
    "clean",
    [TEXT, TEXT.partition("\n")[2], TEXT.partition("NIC0\tPIX")[0], XML],
    ids=["matrix", "no header", "no legend", "xml"],
)
def test_other_output_above_or_below_changes_nothing(tmp_path, clean, other):
    noise, expected = OTHER_OUTPUT[other], loaded(tmp_path, clean)
    for paste in (noise + clean, f"{clean}\n{noise}", f"{clean}\n{noise}{clean}"):
        assert loaded(tmp_path, paste) == expected


def test_the_samples_among_other_output(tmp_path):
    if not SAMPLES.exists():
        pytest.skip("the sample files are absent")
    noise = "".join(OTHER_OUTPUT.values())
    for name in json.loads((SAMPLES / "islands.json").read_bytes()):
        paste = f"{noise}{(SAMPLES / name).read_text()}\n{noise}"
        assert loaded(tmp_path, paste) == load(SAMPLES / name), name


def test_one_gpu_with_its_p2p_table(tmp_path):
    paste = "GPU0\nGPU0 X\nGPU0 CPU Affinity NUMA Affinity\nGPU0 X 0-7 1\nGPU0\nGPU0 X\n"
    assert [gpu.numa for gpu in loaded(tmp_path, paste).gpus] == [1]


@pytest.mark.parametrize(
    "paste",
    [
        XML + XML,
        XML.replace("\n", f"\n{LOG}"),
        XML.replace("\n", "\n[1,0]<stdout>:"),
        XML.replace("</cpu>", '<!-- <pci><gpu dev="3"/></pci> --></cpu>'),
        f'<graphs><channel><gpu dev="0"/></channel></graphs>{XML}<graphs><gpu dev="0"/></graphs>',
    ],
    ids=["twice", "a log inside", "mpirun", "a comment", "NCCL's graph dump"],
)
def test_pasted_xml_gives_the_same(tmp_path, paste):
    assert loaded(tmp_path, paste) == loaded(tmp_path, XML)


def test_xml(tmp_path):
    topology = loaded(tmp_path, f"$ cat topo.xml\n{XML}\n$")
    assert matrix(topology) == [["X", "NV12", "PHB"], ["NV12", "X", "PHB"], ["PHB", "PHB", "X"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.partition("GPU2\tSYS")[0], "row GPU2 is missing"),
        (TEXT.partition("\t X \tSYS\t24")[0], "row GPU2 is cut short: it has 2 of 3"),
        (TEXT.replace("GPU1\tNV12", "GPU1\tNV1"), "row GPU0 has NV12.*row GPU1 has NV1 "),
        (TEXT.replace("GPU1\tNV12\t", "GPU1\t"), "row GPU1 must have X"),
        (TEXT.replace("X \tPHB", "X \tOK"), "row GPU1 is cut short.*'OK'"),
        ("\n".join(TEXT.splitlines()[1:3]), "row GPU2 may be missing"),
        (TEXT + TEXT.replace("NV12", "NV4"), "several matrices"),
        (TEXT + P2P + "GPU0 GPU1\nGPU0 X NV12\nGPU1 NV12 X", "several matrices"),
        (TEXT.partition("GPU2\tSYS")[0] + P2P, "row GPU2 is missing"),
        (P2P + P2P, "only the table of .*-p2p.*give the output of `nvidia-smi topo -m`"),
        ("$ nvidia-smi topo -mp\n" + TEXT, "only the table of .*-mp"),
        (XML + XML.replace('"12"', '"4"'), "several XML dumps"),
        (XML + TEXT.replace("NV12", "PIX"), "different islands"),
        (XML[:60], "has no <gpu>"),
        (XML.replace('tclass="0x030200"/>', "", 1), "damaged"),
        ("", "nvidia-smi topo -m"),
        (b"\x80\x02}q\x00", "nvidia-smi topo -m"),
        (XML[:300], "cut short"),
        (XML.replace('count="12"', 'count="4"', 1), "not symmetric: row GPU0"),
        (XML.replace('dev="2"', 'dev="two"'), "whole number"),
        ("<system><gpu dev='0'/></system>", "not inside a <pci>"),
        ("GPU0 X " * 10**6, "limit"),
        (" " * (10 * 2**20 + 1), "limit of 10 MiB"),
    ],
    ids=lambda value: str(len(value)),
)
def test_a_damaged_file(tmp_path, content, message):
    with pytest.raises(TopologyError, match=message):
        loaded(tmp_path, content)


def test_the_command_prints_what_it_reads(tmp_path):
    command = [sys.executable, "-m", "torch_arfuse", "topo", MACHINES / "cube-mesh.txt"]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert "Islands: [0, 1, 2, 3, 4, 5, 6, 7]" in output and "  7(" in output
    assert loaded(tmp_path, output) == CUBE_MESH


def test_the_command_on_a_bad_file(tmp_path):
    result = CliRunner().invoke(cli.main, ["topo", str(tmp_path / "none")])
    assert result.exit_code == 1 and result.stderr.count("\n") == 1 and "No such" in result.stderr
