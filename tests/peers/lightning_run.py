"""Train under Lightning on two CPU processes, and note the rows that each rank gets.

python lightning_run.py FOLDER
"""

import json
import sys
import warnings
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import chunkwright as cw
from chunkwright.integrations.torch import ChunkSampler

FOLDER = Path(sys.argv[1])
SEEN = {}


class Model(lightning.LightningModule):
    def __init__(self, name, make_loader):
        super().__init__()
        self.line, self.make_loader = torch.nn.Linear(1, 1), make_loader
        self.seen = SEEN[name] = {}

    def train_dataloader(self):
        return self.make_loader(self.trainer.fit_loop.epoch_progress.current.processed)

    def training_step(self, batch):
        self.seen.setdefault(self.current_epoch, []).extend(batch["n"].flatten().tolist())
        return self.line(batch["n"].float().reshape(-1, 1)).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def fit(name, make_loader, *, epochs=2, resume=None, saving=()):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=epochs,
        logger=False,
        callbacks=list(saving),
        enable_checkpointing=bool(saving),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Model(name, make_loader), ckpt_path=resume)
    trainer.strategy.barrier()


def loader(dataset, kind=DataLoader, workers=0, **options):
    loading = {"batch_size": 10, "num_workers": workers}
    return kind(dataset, sampler=ChunkSampler(dataset, window=2, **loading, **options), **loading)


def stateful(epoch):
    return loader(windows, StatefulDataLoader, workers=2, epoch=epoch)


warnings.simplefilter("ignore")
pack, windows = cw.Dataset(FOLDER / "a.h5"), cw.Windows(FOLDER / "a.h5", {0: 1})
early, early_pack = loader(windows), loader(pack)
fit("made early", lambda _: early)
fit("pack made early", lambda _: early_pack)
fit("pack", lambda _: loader(pack, equal_steps=True))
fit("undivided", lambda _: loader(pack, num_replicas=1))
checkpoint = lightning.pytorch.callbacks.ModelCheckpoint
by_step = checkpoint(FOLDER, "{step}", every_n_train_steps=1, save_top_k=-1)
by_epoch = checkpoint(FOLDER, "{epoch}", save_top_k=-1)
fit("whole", stateful, epochs=3, saving=[by_step, by_epoch])
for name in ("step=8", "step=6", "epoch=0"):
    fit(name, stateful, epochs=3, resume=FOLDER / f"{name}.ckpt")
(FOLDER / f"{torch.distributed.get_rank()}.json").write_text(json.dumps(SEEN))
