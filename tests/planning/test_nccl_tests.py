"""The forms of nccl-tests' output, after its src/util.cu. For -U, both likely layouts."""

import json
import re
import textwrap
from pathlib import Path

import pytest

from torch_arfuse.planning.profile import Profile, ProfileError

SAMPLES = Path(__file__).parents[3] / "shared" / "nccl-tests"
GPU = "NVIDIA GeForce RTX 4090"
SIZES = [2**power for power in range(3, 31)]
LOG = "7f3a9:12:34 [0] NCCL INFO Connected all rings, 8 2 float sum 1.00 2.00 3.00 \n"


def time_us(size, slower=1.0):
    return round(slower * (20 + size / 1e5), 2)


def rates(size, ratio, slower=1.0):
    rate = size / time_us(size, slower) / 1e3
    return rate, rate * ratio


def head(ranks=16, group=lambda rank: 0, program="all_reduce_perf", aggregated=1):
    return (
        "# nccl-tests version 2.18.3 nccl-headers=22907 nccl-library=22907\n"
        f"# Collective test starting: {program}\n"
        "# nThread 1 nGpus 1 minBytes 8 maxBytes 1073741824 step: 2(factor) warmup iters: 1 "
        f"iters: 20 agg iters: {aggregated} validation: 1 graph: 0 unalign: 0\n# Using devices\n"
    ) + "".join(
        f"#  Rank {rank:2} Group {group(rank):2} Pid {rank:6} on      node{rank // 4} "
        f"device {rank % 4:2} [0000:19:00] {GPU}\n"
        for rank in range(ranks)
    )


def header(time="time", more="", last=""):
    half = f"{time}   algbw   busbw  #wrong {more}"
    return f"#       size   count   type   redop   root   {half}  {half} {last}\n"


def rows(ratio=1.875, slower=1.0, sizes=SIZES, kind="float sum -1", per_element=4, **form):
    """``between`` comes after each part that is printed on its own."""
    between, more, lines = form.get("between", ""), form.get("more", ""), []
    for size in sizes:
        halves = []
        for factor, wrong in zip((2 * slower, slower), form.get("wrong", "00"), strict=True):
            shown = 3.5 if form.get("cpu") else time_us(size, factor)
            cells = "  ".join(f"{value:6.2f}" for value in (shown, *rates(size, ratio, factor)))
            halves.append(f"{between}  {cells}  {wrong:>6}{more}")
        start = f"{size:12}  {size // per_element:12}  {kind}"
        lines.append(f"{start}{''.join(halves)}{form.get('last', '')}\n")
    return "".join(lines)


def report(per_process=1, time="time", command="./build/all_reduce_perf", ratio=1.875, **shown):
    def timing(size, slower):
        rate, bus = rates(size, ratio, slower)
        return {time: time_us(size, slower), "alg_bw": rate, "bus_bw": bus, "nwrong": 0.0}

    devices = [
        {"rank": rank, "group": 0, "hostname": f"node{rank // 4}", "device_info": GPU}
        for rank in range(0, 16, per_process)
    ]
    results = [
        {"size": size, "count": size // 4, "type": "float", "redop": "sum", "root": "    -1"}
        | {"out_of_place": timing(size, 2), "in_place": timing(size, 1)}
        for size in SIZES
    ]
    config = {"nthreads": 1, "ngpus": per_process, "aggregated_iterations": 1, "devices": devices}
    config |= {"graph": 0, "blocking_collectives": "false"} | shown
    return json.dumps({"version": 1, "args": command.split(), "config": config, "results": results})


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


TOP = head() + header()
FOOTER = "# Out of bounds values : 0 OK\n# Avg bus bandwidth    : 68.4048\n"
RUN = TOP + rows() + FOOTER
PER_ITERATION = "i_min i_max i_p99 i_cv%", "   19.00   25.00   24.00    1.20"
TUNING = "impl algo proto #channels", "  host  RING  LL128  16"
SCATTER = {"ratio": 15 / 16, "per_element": 64, "sizes": SIZES[3:]}
COMMAND = "me@box:~$ mpirun -x NCCL_DEBUG=INFO -H a,b ./build/all_reduce_perf -b 8 -e 1G -f 2"
OTHER_OUTPUT = (
    '{"level": "info", "args": ["-z", "1"]}\n{"cut": \n$ cat loadavg\n0.52 0.58 0.59 1/389 7\n'
    "$ nvidia-smi topo -m\n\tGPU0\tGPU1\nGPU0\t X \tNV4\t0-47\t0\nGPU1\tNV4\t X \t0-47\t0\n"
    f"GPU 0: {GPU} (UUID: GPU-0a1b)\n\t Link 0: 25.781 GB/s\n{LOG}"
    "$ grep -m 5 -C 1 x all_reduce_perf.log\n"
)


def blocking(how):
    return RUN.replace("# Using", f"# Blocking Enabled: wait for completion {how} \n# Using")


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "links").write_bytes(text.encode())
        return Profile.load(tmp_path / "links")

    return load


SAME = {
    "plain": RUN,
    "-I 1": head() + header(more=PER_ITERATION[0]) + rows(more=PER_ITERATION[1]),
    "-I 1, no header": head() + rows(more=PER_ITERATION[1], last="  2026-01-02 03:04:05"),
    "-S 1": head() + header(last="timestamp") + rows(last="  2026-01-02 03:04:05"),
    "-U 1 in each half": head() + header(more=TUNING[0]) + rows(more=TUNING[1]),
    "-U 1 at the end": head() + header(last=TUNING[0]) + rows(last=TUNING[1]),
    "-c 0": TOP + rows(wrong=["N/A", "N/A"]),
    "-N 3, one disturbed": TOP + rows(slower=3) + rows() + rows(),
    "-d all": TOP + rows(slower=3, kind="int8 sum -1", per_element=1) + rows(),
    "-o all": TOP + rows() + rows(slower=2, kind="float prod -1") + rows(kind="float avg -1"),
    "-J": report(),
    "-J -g 4": report(per_process=4),
    "-J in a fence": f"```json\n{report()}\n```\n",
    "log inside rows": TOP + rows(between=LOG + LOG),
    "log with time stamps": TOP + rows(between=f"[2026-01-02 03:04:05] {LOG}"),
    "warning inside rows": TOP + rows(between="\na:1:2 [0] init.cc:12 NCCL WARN slow\n"),
    "log under srun": prefixed(" 0: ", TOP + rows(between=LOG)),
    "log under mpirun": prefixed("[1,0]<stdout>:", TOP + rows(between=LOG)),
    "pasted": f"\ufeffOur results:\n```text\n{RUN}```\n".replace("\n", "\r\n"),
    "among other collectives": head(program="reduce_scatter_perf") + rows(**SCATTER) + RUN,
    "after an aborted run": head(ranks=4) + RUN,
    "repeated, and cut": RUN + TOP + rows(sizes=SIZES[:5]),
    "among other output": OTHER_OUTPUT + RUN + OTHER_OUTPUT,
    "other output between lines": (TOP + rows()).replace("\n", f"\n{OTHER_OUTPUT}"),
    "another library's warning inside rows": TOP + rows(between="[17.5] [a:1:0] UCX WARN slow\n"),
    "other numbers after a cut row": RUN + TOP + rows()[:-40] + "\n0.52 0.58 0.59 1 2 3 4 5\n",
    "-J among other output": f"{OTHER_OUTPUT}$ cat out.json\n{report()}me@box:~$ {OTHER_OUTPUT}",
    "-J with the log inside": json.dumps(json.loads(report()), indent=1).replace("\n", f"\n{LOG}"),
    "-J wrapped": "\r\n".join(textwrap.wrap(report(), 80, drop_whitespace=False)),
    "-J twice": report() + report(),
    "-J below its table": RUN + report(),
    "harmless options": f"{COMMAND} -z 0 -m 1 -G 5 -a 3 -R 1 -c 1 -n 50 | grep -m 99 .\n{RUN}",
    "an option given twice": f"{COMMAND} -z 1 -z 0\n{RUN}",
    "the launcher's options": f"srun -J all_reduce_perf -C 16 ./all_reduce_perf -b 8\n{RUN}",
    "another program's options": f"$ ./all_gather_perf -z 1\n{rows(**SCATTER)}{RUN}",
    "an aborted -z 1": f"{COMMAND} -z 1\n{blocking('').partition('#    ')[0]}{COMMAND}\n{RUN}",
    "before a -z 1 that has no output": f"{RUN}{COMMAND} -z 1\n",
}


@pytest.mark.parametrize("form", SAME)
def test_each_form_gives_the_measured_curve(load, form):
    profile = load(SAME[form])
    assert (profile.ranks, profile.hosts, profile.device) == (16, 4, GPU)
    expected_s = [time_us(size) / 1e6 for size in SIZES]
    assert profile.cost.baseline.time_s(SIZES) == pytest.approx(expected_s, rel=1e-3)


def test_runs_that_agree_give_their_median(load):
    link = load(RUN + TOP + rows(slower=1.04)).cost.baseline
    assert link.time_s(2**30) == pytest.approx(time_us(2**30, 1.02) / 1e6)


@pytest.mark.parametrize(("group", "hosts"), [(lambda r: r % 4, 4), (lambda r: r // 4, 1)])
def test_split_groups_count_as_one_group(load, group, hosts):
    profile = load(head(group=group) + header() + rows(ratio=1.5))
    assert (profile.ranks, profile.hosts) == (4, hosts)


def test_rows_alone_give_the_ranks_and_no_device(load):
    profile = load(rows())
    assert (profile.ranks, profile.hosts, profile.device) == (16, 2, "")


def test_a_short_curve_that_has_levelled_off(load):
    def row(size):
        half = f"{20 + size / 1e3:.1f} 1.00 1.00 0"
        return f"{size} {size // 4} float sum -1 {half} {half}\n"

    link = load(head(ranks=2) + header() + "".join(map(row, SIZES[:21]))).cost.baseline
    assert link.time_s(10**9) == pytest.approx(1, rel=0.01)


REFUSED = {
    "cut early": (TOP + rows(sizes=SIZES[:4]), "curve ends at 64 bytes"),
    "cut while rising": (TOP + rows(sizes=SIZES[:22]), "curve ends at 16777216 bytes"),
    "the default size": (TOP + rows(sizes=[2**25]), "curve ends at 33554432 bytes"),
    "two settings": (RUN + TOP + rows(slower=1.2), "2 runs that disagree"),
    "one setting in three": (RUN + RUN + TOP + rows(slower=0.8), "3 runs that disagree"),
    "two settings, rows alone": (rows() + rows(slower=1.2), "2 runs that disagree"),
    "two settings, one header": (TOP + rows() + rows(slower=2), "2 runs that disagree"),
    "two ranges": (TOP + rows(sizes=SIZES[:9]) + TOP + rows(sizes=SIZES[9:]), "different sizes"),
    "two machines": (RUN + RUN.replace(GPU, "Tesla T4"), "different GPUs"),
    "reduce-scatter": (rows(**SCATTER), "another collective"),
    "reduce-scatter by its rates": (TOP + rows(ratio=15 / 16), "another collective"),
    "reduce": (rows(ratio=1, kind="float sum 0"), "another collective"),
    "old all-gather": (rows(ratio=15 / 16, kind="float"), "another collective"),
    "send": (rows(ratio=1, wrong=["0", "N/A"]), "another collective"),
    "send with -c 0": (TOP + rows(ratio=1, wrong=["N/A", "N/A"]), "another collective"),
    "-J of another": (report(command="/opt/alltoall_perf"), "from alltoall_perf"),
    "-C 1": (head() + header("cputime") + rows(cpu=True), "made with -C 1"),
    "-C 1, no header": (rows(cpu=True), "does not fit the algbw.*-C"),
    "-C 1 -J": (report(time="cpu_time"), "made with -C 1"),
    "-m": (head(aggregated=8) + header() + rows(), "made with -m 8"),
    "-z 1": (blocking("and barrier after each collective"), "made with -z 1, .* barrier"),
    "-z 2": (blocking("after each collective (no barrier)"), "made with -z 2"),
    "-z 1 in one run of two": (RUN + blocking("and barrier after each collective"), "-z 1"),
    "-z 1 -J": (report(blocking_collectives="true"), "made with -z 1"),
    "-z 1 below the rows": (f"{rows()}That was `all_reduce_perf -z 1`.", "made with -z 1"),
    "-z 1 on a continued line": (f"{COMMAND} \\\n>  -g 1 \\\n  -z 1\n{RUN}", "made with -z 1"),
    "-z 1 on a long line": (f"mpirun {'-x A=1 ' * 300} all_reduce_perf -z 1\n{RUN}", "-z 1"),
    "-z 1 in a list": (f"Running ['all_reduce_perf', '-b', '8', '-z', '1']\n{RUN}", "-z 1"),
    "-u": (RUN.replace("unalign: 0", "unalign: 1"), "made with -u 1"),
    "-J of two settings": (report() + report().replace("10757.42", "20757.42"), "disagree"),
    "with a profile": (RUN + '{"format": "torch_arfuse.links"}', "profile and nccl-tests"),
    "wrong values": (TOP + rows(wrong=["0", "1e+06"]), "wrong values"),
    "failed": (RUN.replace("0 OK", "2 FAILED"), "wrong values"),
    "one GPU": (head(ranks=1) + header() + rows(ratio=0), "one GPU"),
    "devices cut": (head(ranks=8) + header() + rows(), "not all there"),
    "devices elided": (re.sub("#  Rank  [2-9].*", "...", RUN), "leave out rank 2"),
    "uneven groups": (head(group=lambda r: r % 3) + rows(), "different sizes"),
    "too many to infer": (rows(ratio=2 * 1023 / 1024), "number of GPUs is unknown"),
    "-J with NaN": (report().replace('"time": 20.0', '"time": "nan"', 1), "cannot take nan s"),
    "-J cut": (report()[:999], "not valid JSON"),
    **{
        f"a time of {time}": (RUN.replace(" 10757.42 ", f" {time} "), "bytes cannot take")
        for time in ("1e308", "1e+999", "inf", "-nan", "-5.00", "0.00")
    },
}


@pytest.mark.parametrize("form", REFUSED)
def test_a_refusal_is_one_line_with_the_cause(load, form):
    text, cause = REFUSED[form]
    with pytest.raises(ProfileError, match=cause) as caught:
        load(text)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("given", "named"),
    [
        *((each, each) for each in ("-z 1", "-z 2", "-z 3", "-C 1", "-m 4", "-a 2")),
        *((each, each) for each in ("-D 1", "-H 1", "-u 3")),
        *((each, "-z 1") for each in ("-z1", "--blocking 1", "--blocking=1", "--block 1")),
    ],
)
def test_an_option_that_only_the_command_shows_is_refused(load, given, named):
    for text in (f"{COMMAND} {given} -g 1\n{RUN}", report(command=f"./perf -b 8 {given}")):
        with pytest.raises(ProfileError, match=f"made with {named}, so"):
            load(text)


def test_a_saved_profile_among_other_output(load, tmp_path):
    (profile := load(RUN)).save(tmp_path / "saved")
    saved = (tmp_path / "saved").read_text()
    assert load(f"{OTHER_OUTPUT}$ cat links.json\n{saved}{OTHER_OUTPUT}{saved}") == load(saved)
    with pytest.raises(ProfileError, match="several saved files that differ"):
        load(saved + saved.replace(f'"ranks": {profile.ranks}', '"ranks": 8'))


@pytest.mark.parametrize("name", ["a100x8_1node.txt", "h100x8_1node.txt"])
def test_a_sample_among_other_output(load, name):
    if not SAMPLES.exists():
        pytest.skip("the sample files are absent")
    text = (SAMPLES / name).read_text()
    assert load(f"{OTHER_OUTPUT}{COMMAND}\n{text}\n{OTHER_OUTPUT}") == load(text)
