"""The packed code gives back every bit, on every instruction set, and refuses damaged messages."""

import random
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch

from torch_arfuse.encodings import Chunk, Outcome, Packed
from torch_arfuse.kernels import library, packing

CODE, VECTOR_LEVEL = Packed(), library._vector_level
ROOT = Path(__file__).parents[2]
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
SPECIAL = [0.0, -0.0, float("inf"), -float("inf"), float("nan"), 1e-45, -1e-40, 6e-8, 65504.0]


def bits(values):
    return values.cpu().view(torch.uint8)


def random_values(draws, count, dtype):
    """Stretches of everything that gradients can be, and of random bits."""
    generator = torch.Generator().manual_seed(draws.getrandbits(32))

    def normal(size):
        return torch.randn(size, generator=generator) * 10.0 ** draws.randint(-6, 2)

    def some(size):
        return torch.rand(size, generator=generator) < draws.random()

    kinds = [
        lambda n: torch.zeros(n),
        lambda n: normal(n),
        lambda n: normal(n).bfloat16(),
        lambda n: normal(n).half(),
        lambda n: sum(normal(1).abs() * torch.randn(n, generator=generator).half() for _ in "ab"),
        lambda n: sum(normal(n).bfloat16().float() for _ in range(draws.randint(2, 9))),
        lambda n: normal(n).bfloat16() * some(n),
        lambda n: torch.where(some(n), normal(n), 0),
        lambda n: normal(n) * (torch.randn(n, generator=generator) * draws.randint(1, 30)).exp(),
        lambda n: torch.where(some(n), normal(n), torch.tensor(draws.choices(SPECIAL, k=n))),
        lambda n: torch.full((n,), draws.choice(SPECIAL)),
        lambda n: torch.randint(256, (n * dtype.itemsize,), generator=generator).byte().view(dtype),
    ]
    pieces = []
    while sum(map(len, pieces)) < count:
        pieces.append(draws.choice(kinds)(draws.choice([1, 50, 64, 300, 2100])).to(dtype))
    return torch.cat(pieces)[:count]


def assert_same_numbers(found, expected):
    assert torch.equal(found.isnan(), expected.isnan())
    assert torch.equal(*(bits(t.masked_fill(t.isnan(), 0)) for t in (found, expected)))


def chunk_of(values, slices=1, before=1.0, after=1.0):
    counters = values.new_zeros(2 + slices, dtype=torch.int32)
    outcome = values.new_zeros(len(Outcome._fields), dtype=torch.float32)
    return Chunk(values, slices, before, after, counters, outcome)


def outcome_of(chunk):
    assert not chunk.counters.any()
    return Outcome(*chunk.outcome.tolist())


def packed(values, slices=1, factor=1.0, room=None):
    room = room or CODE.most_bytes(values, slices)
    outbox = torch.full((slices, room), 7, dtype=torch.uint8, device=values.device)
    CODE.encode(chunk := chunk_of(values, slices, factor), outbox)
    assert not chunk.counters.any()
    return outbox


def size_of(values):
    return CODE.sizes(packed(values, room=CODE.header_bytes))[0]


def unpack(inbox, values, factor=1.0):
    CODE.decode(chunk := chunk_of(values, len(inbox), after=factor), inbox)
    return outcome_of(chunk)


@pytest.fixture(params=["widest", "avx2", "portable", pytest.param("cuda", marks=pytest.mark.gpu)])
def unit(request, monkeypatch):
    """Return the device, on which this instruction set then runs."""
    if request.param in ("avx2", "portable"):
        level = min(VECTOR_LEVEL(), request.param == "avx2")
        monkeypatch.setattr(library, "_vector_level", lambda: level)
        monkeypatch.setattr(library, "_kernels_for", library._kernels_for.__wrapped__)
    return "cuda" if request.param == "cuda" else "cpu"


@DTYPES
def test_every_bit_comes_back(unit, dtype):
    draws = random.Random(0)
    for count in [1, 2, 31, 1023, 1024, 1025, *(draws.randint(1, 12000) for _ in range(60))]:
        offset, slices = draws.choice([0, 0, 1, 2]), draws.choice([1, 1, 3, 8, 40])
        original = random_values(draws, offset + count, dtype)
        values, found = original.to(unit)[offset:], torch.ones(count + 16, dtype=dtype).to(unit)
        inbox, target = packed(values, slices), found[8 - offset :][:count]
        assert not any(unpack(inbox, target)[2:])
        assert torch.equal(bits(target), bits(values))
        assert (found[: 8 - offset] == 1).all() and (found[8 - offset + count :] == 1).all()


@DTYPES
def test_every_instruction_set_reads_what_the_others_write(unit, dtype):
    values = random_values(random.Random(1), 90_000, dtype)
    ours, found = packed(values.to(unit), 3), torch.empty_like(values)
    with mock.patch.object(library, "_vector_level", VECTOR_LEVEL):
        theirs = packed(values, 3)
        assert not any(unpack(ours.cpu(), found)[2:]) and torch.equal(bits(found), bits(values))
    assert CODE.sizes(ours) == CODE.sizes(theirs)
    unpack(theirs.to(unit), found := torch.empty_like(values, device=unit))
    assert torch.equal(bits(found), bits(values))


@DTYPES
def test_a_factor_gives_the_bits_of_a_pass_of_its_own(unit, dtype):
    every = torch.arange(-(2**15), 2**15).short()
    every = every.int().view(dtype) if dtype.itemsize == 4 else every.view(dtype)  # or subnormals
    values = torch.cat([every, random_values(random.Random(4), 9001, dtype)]).to(unit)
    original, inbox, found = values.clone(), packed(values), torch.empty_like(values)
    for factor in (0.5, 0.125, 4 / 3, 8 / 7):
        unpack(packed(values, factor=factor), found)
        assert_same_numbers(found, values * factor)
        unpack(inbox, found, factor)
        assert_same_numbers(found, values * factor)
    assert torch.equal(bits(values), bits(original))


@DTYPES
def test_terms_are_added_in_their_order_and_rounded_once(unit, dtype):
    draws = random.Random(5)
    for received, place in [(0, 0), (1, 1), (2, 0), (2, 1), (2, 2), (4, 0), (4, 2), (4, 3)]:
        count, terms = draws.randint(1, 5000), max(received, place + 1)
        rows = torch.stack([random_values(draws, count, dtype) for _ in range(terms)]).to(unit)
        inbox, scaled = packed(rows, terms, 0.25)[:received], (rows * 0.25).float()
        inbox[place : place + 1, CODE.header_bytes :] = 0  # the own message is not decoded
        expected = sum(scaled[1:], scaled[0]).to(dtype)
        chunk, found = chunk_of(rows, terms, 0.25, 4 / 3), torch.empty_like(expected)
        CODE.reduce(chunk, place, inbox, place, found)
        assert_same_numbers(found, expected * (4 / 3))
        outbox = inbox.new_empty(1, CODE.most_bytes(rows, terms))
        CODE.reduce(chunk, place, inbox, place, outbox)
        outcome = unpack(outbox, found[None])
        assert_same_numbers(found, expected)
        assert outcome.terms_share == outcome_of(chunk).terms_share and outcome.sums_share > 0


def test_sizes():
    def bits_per_value(values):
        return 8 * size_of(values) / len(values)

    generator = torch.Generator().manual_seed(0)
    own = [torch.randn(2**16, generator=generator).bfloat16().float() for _ in range(32)]
    assert bits_per_value(own[0]) < 11.25 and bits_per_value(own[0].bfloat16()) < 11.25
    for terms, most_bits in {2: 14.1, 4: 15.7, 8: 17.1, 32: 20.3}.items():
        assert bits_per_value(sum(own[:terms])) < most_bits
    assert bits_per_value((own[0] / 3).half()) < 14.25 and bits_per_value(own[0] / 3) < 27.25
    assert bits_per_value(own[0] * 0 + 0) < 0.07 and bits_per_value(own[0].relu()) < 6.85
    assert bits_per_value(own[0] * (own[1] > 0)) < 7.85, "zeros of both signs"
    noise = torch.randint(256, (2**16,), generator=generator).byte()
    for dtype in packing.DTYPES:
        assert size_of(noise.view(dtype)) < 1.005 * len(noise)


def test_dealt_slices_pack_alike_whatever_the_tensors():
    values = torch.cat([torch.zeros(2**18), torch.randn(2**18), torch.randn(2**18).bfloat16()])
    sizes = CODE.sizes(packed(values, 8))
    assert max(sizes) < 1.01 * min(sizes)


def test_a_message_that_does_not_fit_stays_in_its_room_and_writes_nothing(unit):
    values = torch.stack([torch.zeros(3000), torch.randn(3000), torch.zeros(3000)]).to(unit)
    sizes = CODE.sizes(packed(values, 3))
    for room in (24, 40, sizes[1] // 16 * 8, (sizes[1] - 1) // 8 * 8):
        memory = torch.full((4, room), 7, dtype=torch.uint8, device=unit)
        CODE.encode(chunk_of(values, 3), memory[:3])
        assert CODE.sizes(memory[:3]) == sizes and (memory[3] == 7).all()
        assert (memory[2, sizes[2] :] == 7).all()
        # The first message has fitted, but it tells of the others. So does a sum of it.
        chunk, found = chunk_of(values, 3), torch.ones_like(values[:1])
        CODE.reduce(chunk, 0, memory[:1], 1, found[0])
        CODE.reduce(chunk, 0, memory[:1], 1, outbox := packed(found))
        for outcome in (outcome_of(chunk), unpack(outbox, found)):
            assert outcome.overflowed and not outcome.damaged and (found == 1).all()
            assert outcome.terms_share == pytest.approx(sizes[1] / CODE.most_bytes(values, 3))


def test_a_malformed_message_is_refused(unit):
    values = torch.randn(3000).bfloat16().float().to(unit)
    inbox, size, found = packed(values), size_of(values), torch.empty_like(values)
    assert not unpack(inbox, found).damaged
    for short in (24, 48, size // 8 * 8 - 8):
        assert unpack(inbox[:, :short].clone(), found).damaged
    assert unpack(inbox, found[1:]).damaged and unpack(inbox, found.half()).damaged
    # The tag, the count, the size, the flags; a tile's place, unary words, size and low halves.
    for place in (1, 4, 10, 13, 26, 27, 28, 30):
        damaged = inbox.clone()
        damaged[0, place] ^= 1
        assert unpack(damaged, found).damaged, place
        CODE.reduce(chunk_of(values), 0, damaged, 1, outbox := torch.empty_like(inbox))
        assert unpack(outbox, found).damaged, "the sum's readers learn of it"
    for wrong in (values.double(), values[::2]):
        with pytest.raises(ValueError, match="contiguous values of float32"):
            packed(wrong)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.parametrize(("simd", "kind"), [(True, "kFloat"), (False, "kHalf")])
def test_a_core_and_a_warp_under_the_sanitizers(simd, kind, tmp_path):
    if simd and not library._vector_level():
        pytest.skip("this processor has no AVX2")
    command = "g++ -std=c++17 -O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    command += f" -fno-strict-aliasing -ffp-contract=off -DARFUSE_TYPE={kind}"
    command += simd * " -march=native"  # for AVX-512, where there is that
    source, program = Path(__file__).with_name("fuzz_packing.cpp"), tmp_path / "fuzz"
    subprocess.run([*command.split(), "-I", ROOT / "csrc", source, "-o", program], check=True)
    ran = subprocess.run([program, "4000"], capture_output=True, text=True, timeout=300)
    assert ran.returncode == 0 and "refused" in ran.stdout, ran.stderr
