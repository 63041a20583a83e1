"""Seeded random programs, beside stock DDP and with a plan running.

A program has one or two wrappers, with branches that differ by rank and collectives of their own.
Each step is first tried on a stock DDP that sends nothing and lists what it would have launched. If
the lists differ, stock DDP could not run the step, and all ranks take rank 0's branches instead.
"""

import contextlib
import copy
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_arfuse as arfuse
from language import plans_win, slow_link
from ranks import device, from_every_rank, on_ranks, second_group
from twins import WIDTH, MeanInBackward, Twins, batch, buckets_of, loss_of

STEPS, BLOCKS, ROWS = 24, 6, 400
DTYPES = torch.float32, torch.float32, torch.float64, torch.bfloat16


class Program(nn.Module):
    def __init__(self, draws):
        super().__init__()
        dtypes = draws.choice([DTYPES, DTYPES[:1]])
        self.table = nn.Embedding(ROWS, WIDTH)
        layers = (nn.Linear(WIDTH, WIDTH, dtype=draws.choice(dtypes)) for _ in range(BLOCKS))
        self.blocks = nn.ModuleList(layers)
        self.is_tied = draws.random() < 0.5

    def forward(self, x, skipped, touches, talk):
        """``talk(place, x)`` may run a collective. A rank that ``touches`` uses every weight."""
        x = talk(-1, x.clone().requires_grad_())
        x = x + self.table((x[:, 0].abs() * 50).long().clamp(max=ROWS - 1))
        for place, block in enumerate(self.blocks):
            if place not in skipped:
                x = x + block(x.to(block.weight.dtype)).tanh().float()
            x = talk(place, x)
        loss = loss_of(x @ self.table.weight.T if self.is_tied else x)
        unused = (p for place in skipped for p in self.blocks[place].parameters() if touches)
        return loss + 0 * sum(p.sum().float() for p in unused)


class Wrapper:
    """One model three times: fused, stock, and stock with no communication."""

    def __init__(self, number, draws, groups, launches):
        self.number, self.groups, self.launches = number, groups, launches
        self.home = draws.choice([0, 0, 1])
        self.kind = draws.choice(["plain", "plain", "unused", "unused", "static"])
        options = {
            "process_group": groups[self.home],
            "find_unused_parameters": self.kind == "unused",
            "static_graph": self.kind == "static",
            "gradient_as_bucket_view": draws.random() < 0.5,
            "bucket_cap_mb": draws.choice([None, 1e-3, 3e-3]),
        }
        config = arfuse.Config(
            planner=draws.choice([arfuse.BySize(1e-5), arfuse.BySize(2e-3), "optimal"]),
            packing=draws.random() < 0.5,
            route=draws.choice(["flat", "rows", "two-level", "trees"]),
            topology=[[0], list(range(1, dist.get_world_size()))],
        )
        module = Program(draws).to(device())
        self.silent = DistributedDataParallel(copy.deepcopy(module), **options)
        self.silent.register_comm_hook(None, self.note_bucket)
        self.twins = Twins(module, config, tolerance=0.02, **options)
        self.talks = {  # by place: the group, the first step, and whether it is in forward
            place: (draws.randrange(3), draws.choice([0, 0, 13]), draws.random() < 0.2)
            for place in draws.sample(range(-1, BLOCKS), draws.randrange(3))
        }
        self.never = draws.sample(range(BLOCKS), draws.randrange(2))

    def note_bucket(self, _, bucket):
        self.launches.append((self.home, self.number, bucket.buffer().numel()))
        (done := torch.futures.Future()).set_result(bucket.buffer())
        return done

    def loss(self, model, step, x, skipped):
        def talk(place, x):
            group, first_step, is_in_forward = self.talks.get(place, (0, STEPS, False))
            if step < first_step:
                return x
            if model is not self.silent:
                if is_in_forward:
                    dist.all_reduce(x.new_ones(3), group=self.groups[group])
                return MeanInBackward.apply(x, self.groups[group])
            mark = group, self.number, f"talk {place}"
            self.launches += [mark] * is_in_forward
            x = x.clone()
            x.register_hook(lambda _: self.launches.append(mark))
            return x

        is_static = self.kind == "static"
        return model(x, self.never if is_static else skipped, self.kind == "plain", talk)


def run_step(wrappers, which, step, x, choices, syncs):
    order, skipped = choices
    models = [(wrappers[i], which(wrappers[i]), skipped[i]) for i in order]
    with contextlib.ExitStack() as stack:
        for _, model, _ in () if syncs else models:
            stack.enter_context(model.no_sync())
        sum(wrapper.loss(model, step, x, own) for wrapper, model, own in models).backward()


def stock_can_run(launches):
    """NCCL needs one order of all launches. Gloo needs one in each group, and one of the waits."""
    if device().type == "cpu":
        waits = [launch for launch in launches if "talk" in str(launch)]
        launches = sorted(launches, key=lambda launch: launch[0]) + waits
    return all(theirs == launches for theirs in from_every_rank(launches))


@on_ranks(2, 3, gpu=True)
def test_random_programs():
    groups = [dist.group.WORLD, second_group(), second_group()]
    first_seed, differing_steps = 8 * (dist.get_world_size() - 2), 0
    for seed in range(first_seed, first_seed + 8):
        try:
            with slow_link(latency_s=1e-2), plans_win():
                differing_steps += run_program(seed, groups)
        except Exception as error:
            raise AssertionError(f"program {seed}") from error
    assert differing_steps > 20


def run_program(seed, groups):
    draws, own, launches = random.Random(seed), random.Random(f"{seed} {dist.get_rank()}"), []
    wrappers = [Wrapper(number, draws, groups, launches) for number in range(draws.choice([1, 2]))]
    differing_steps = 0
    for step in range(STEPS):
        # DDP's own rebuilds wait in forward, so until they are over the wrappers keep their order.
        order = own.sample(range(len(wrappers)), len(wrappers)) if step > 2 else [0, 1]
        skipped = [own.sample(range(BLOCKS), own.randrange(3)) for _ in wrappers]
        choices, x = (order[: len(wrappers)], skipped), batch()
        for syncs in [False] * (step > 2 and draws.random() < 0.2) + [True]:
            launches.clear()
            run_step(wrappers, lambda wrapper: wrapper.silent, step, x, choices, syncs)
            everyones = from_every_rank(choices)
            taken = choices if stock_can_run(launches) else everyones[0]
            differing_steps += any(other != taken for other in from_every_rank(taken))
            run_step(wrappers, lambda wrapper: wrapper.twins.stock, step, x, taken, syncs)
            run_step(wrappers, lambda wrapper: wrapper.twins.fused, step, x, taken, syncs)
        for wrapper in wrappers:
            wrapper.twins.assert_same_gradients()
            for model in (*wrapper.twins, wrapper.silent):
                model.zero_grad()
    for wrapper in wrappers:
        fused = wrapper.twins.fused
        assert fused.fusion.active and fused.fusion.settled
        if not (wrapper.kind == "static" and wrapper.never):
            assert fused.fusion.plan.measured, fused.fusion.plan.summary()
            assert buckets_of(fused) == fused.fusion.plan.layout
        fused.fusion.close()
    return differing_steps
