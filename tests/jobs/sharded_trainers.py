"""Run under torchrun: under a trainer, ShardedOptimizer follows DDP and the plain optimizer."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import AdamW

import torch_arfuse as arfuse

library, folder = sys.argv[1], Path(sys.argv[2])
CUDA = torch.cuda.is_available()
DATA = [{"x": x} for x in torch.randn(64, 5, generator=torch.Generator().manual_seed(0))]
SETTINGS = {"lr": 0.05, "eps": 0.01}  # with so large an eps, the gradients' scale matters


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5))

    def forward(self, x):
        return {"loss": (self.layers(x) - x).square().mean()}


class Averaging(AdamW):
    """Like a schedule-free optimizer, it has other weights for evaluation."""

    training = True

    def train(self):
        self._swap(True)

    def eval(self):
        self._swap(False)

    @torch.no_grad()
    def _swap(self, training):
        if training != self.training:
            self.training = training
            for parameter, state in self.state.items():
                parameter.add_(state["exp_avg"], alpha=1 if training else -1)


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, check_device=False)


def assert_same_state(ours, theirs):
    assert_same(ours["state"], theirs["state"])
    assert ours["param_groups"] == theirs["param_groups"]


def assert_sharded(optimizer):
    assert isinstance(optimizer, arfuse.ShardedOptimizer) and optimizer.model.fusion.active
    assert sum(state["exp_avg"].numel() for state in optimizer.state.values()) < 50


def under_lightning():
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.strategies import DDPStrategy

    from torch_arfuse.integrations.lightning import FusedDDPStrategy

    class Module(lightning.LightningModule):
        def __init__(self, overlap, manual, kind):
            super().__init__()
            self.kind = kind
            self.net, self.overlap, self.automatic_optimization = Net(), overlap, not manual

        def on_train_start(self):
            if CUDA:  # Lightning builds DDP on a side stream, and does not wait for its broadcast
                torch.cuda.synchronize()

        def training_step(self, batch):
            loss = self.net(**batch)["loss"]
            if not self.automatic_optimization:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.clip_gradients(self.optimizers(), 0.05, "norm")
                self.optimizers().step()
            return loss

        def on_train_epoch_start(self):
            if hasattr(self.optimizers(), "train"):
                self.optimizers().train()

        def on_train_epoch_end(self):
            if hasattr(self.optimizers(), "eval"):
                self.optimizers().eval()

        def configure_optimizers(self):
            if self.overlap is None:
                optimizer = self.kind(self.parameters(), **SETTINGS)
            else:
                settings = {"overlap": self.overlap, "elementwise": self.kind is not AdamW}
                model = self.trainer.model
                optimizer = arfuse.ShardedOptimizer(model, self.kind, **settings, **SETTINGS)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def fit(name, overlap, resume=None, manual=False, views=False, kind=AdamW, **settings):
        """Train to the end of epoch 1, and return its checkpoint. None is the plain optimizer."""
        strategy = DDPStrategy if overlap is None else FusedDDPStrategy
        trainer = lightning.Trainer(
            strategy=strategy(gradient_as_bucket_view=views),
            devices=2,
            max_epochs=2,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            callbacks=[ModelCheckpoint(folder / name, "{epoch}", save_top_k=-1)],
            **settings,
        )
        batches = torch.utils.data.DataLoader(DATA, batch_size=4)
        first = resume and folder / resume / "epoch=0.ckpt"
        trainer.fit(Module(overlap, manual, kind), batches, ckpt_path=first)
        if overlap is not None:
            assert_sharded(trainer.optimizers[0])
        trainer.save_checkpoint(folder / name / "after.ckpt")
        files = ("epoch=1.ckpt", "after.ckpt")
        last, after = (torch.load(folder / name / file, weights_only=True) for file in files)
        assert_same_state(last["optimizer_states"][0], after["optimizer_states"][0])
        return last

    for case, settings in {
        "norm": {"gradient_clip_val": 0.05, "accumulate_grad_batches": 2},
        "value": {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value", "views": True},
        "manual": {"manual": True},
    }.items():
        theirs = fit(f"{case} stock", None, **settings)
        for ours in (
            fit(f"{case} sharded", False, **settings),
            fit(f"{case} from stock", True, f"{case} stock", **settings),
            fit(f"{case} from sharded", False, f"{case} sharded", **settings),
            fit(f"{case} back to stock", None, f"{case} sharded", **settings),
        ):
            assert_same(ours["state_dict"], theirs["state_dict"])
            assert_same_state(ours["optimizer_states"][0], theirs["optimizer_states"][0])
    theirs, ours = (fit(f"averaging {way}", way, kind=Averaging) for way in (None, True))
    assert_same(ours["state_dict"], theirs["state_dict"])


def under_transformers():
    from transformers import Trainer, TrainingArguments

    from torch_arfuse.integrations.transformers import FusionCallback

    def new_trainer(name, by_hand=False, wrapped=False, max_grad_norm=0.05, kind=None):
        arguments = TrainingArguments(
            str(folder / name),
            max_steps=8,
            save_steps=4,
            logging_steps=1,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            optim="adamw_torch",
            learning_rate=SETTINGS["lr"],
            adam_epsilon=SETTINGS["eps"],
            max_grad_norm=max_grad_norm,
            use_cpu=not CUDA,
            disable_tqdm=True,
        )
        module, optimizer = Net().to(arguments.device), None
        if by_hand:
            model = arfuse.FusedDDP(module, gradient_as_bucket_view=True)
            groups = [{"params": [p for p in module.parameters() if p.dim() == n]} for n in (2, 1)]
            optimizer = arfuse.ShardedOptimizer(model, AdamW, groups, weight_decay=0.0, **SETTINGS)
            module = model if wrapped else module
        return Trainer(
            module,
            arguments,
            train_dataset=DATA,
            optimizers=(optimizer, None),
            optimizer_cls_and_kwargs=kind and (kind, SETTINGS),
        )

    def train(name, fusing=None, resume=None, **settings):
        trainer = new_trainer(name, **settings)
        if fusing is not None:
            trainer.add_callback(FusionCallback(trainer, **fusing))
        trainer.train(resume and str(folder / resume / "checkpoint-4"))
        if fusing is not None:
            assert_sharded(trainer.optimizer.optimizer)
            assert trainer.model_wrapped is trainer.optimizer.optimizer.model
            assert trainer.model_wrapped.module is trainer.model
        dist.barrier()
        return trainer

    def assert_follows(ours, theirs):
        assert_same(ours.model.state_dict(), theirs.model.state_dict())
        norms, states = [], []
        for trainer in (ours, theirs):
            norms.append(torch.tensor([log["grad_norm"] for log in trainer.state.log_history[:8]]))
            file = Path(trainer.args.output_dir) / "checkpoint-8" / "optimizer.pt"
            states.append(torch.load(file, weights_only=True))
        assert_same(*norms)
        assert_same_state(*states)

    shard, theirs = {"shard_optimizer": True}, train("stock")
    assert_follows(ours := train("sharded", shard), theirs)
    ours.train(str(folder / "stock" / "checkpoint-4"))
    dist.barrier()
    assert_follows(ours, theirs)
    assert_follows(train("from stock", {**shard, "overlap": True}, "stock"), theirs)
    assert_follows(train("from sharded", shard, "sharded"), theirs)
    assert_follows(train("back to stock", None, "sharded"), theirs)
    assert_follows(train("by hand", {}, by_hand=True), theirs)
    assert_follows(train("unclipped", shard, max_grad_norm=0), train("free", max_grad_norm=0))

    with pytest.raises(ValueError, match=r"Averaging is not.*elementwise=True.*FusionCallback"):
        train("not vouched for", shard, kind=Averaging)
    ours = train("vouched for", {**shard, "elementwise": True}, kind=Averaging)
    assert_follows(ours, theirs := train("averaging", kind=Averaging))
    before = ours.model.layers[0].weight.clone()
    for trainer in (ours, theirs):
        trainer.evaluate(DATA)  # which calls the optimizer's eval() through Accelerate's wrapper
    assert not torch.equal(ours.model.layers[0].weight, before)
    assert_same(ours.model.state_dict(), theirs.model.state_dict())

    with pytest.raises(RuntimeError, match=r"wrapped twice.*FusionCallback"):
        train("no callback", by_hand=True)
    with pytest.raises(TypeError, match="a second time"):
        train("wrapped", {}, by_hand=True, wrapped=True)
    trainer = new_trainer("plain")
    trainer.optimizer = AdamW(trainer.model.parameters())
    trainer.add_callback(FusionCallback(trainer, **shard))
    with pytest.raises(RuntimeError, match="optimizer_cls_and_kwargs"):
        trainer.train()


{"lightning": under_lightning, "transformers": under_transformers}[library]()
print(f"rank {dist.get_rank()}: {library} agrees\n", end="", flush=True)
