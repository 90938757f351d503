"""One rank of a job under torchrun. It notes its weights after each epoch, and what it writes."""

import hashlib
import json
import os
import signal
import sys
from pathlib import Path

from moefast import train
from moefast.training.loop import Trainer

RANK, NOTES = int(os.environ["RANK"]), Path(os.environ["NOTES"])
notes = {"weights": [], "graphs": [], "writes": 0}
run_epoch, train_epoch, fsync = Trainer._run_epoch, Trainer._train, os.fsync


def noted_epoch(self, epoch, progress):
    if RANK == 1 and str(epoch) == os.environ.get("KILL_AT"):
        os.kill(os.getpid(), signal.SIGKILL)
    record = run_epoch(self, epoch, progress)
    values = b"".join(x.numpy().tobytes() for x in self.model.state_dict().values())
    notes["weights"].append(hashlib.sha256(values).hexdigest())
    return record


def noted_training(self, selections, *arguments):
    notes["graphs"] = [row for index, _ in selections for row in index.tolist()]
    return train_epoch(self, selections, *arguments)


def noted_write(descriptor):
    notes["writes"] += 1
    fsync(descriptor)


if __name__ == "__main__":
    Trainer._run_epoch, Trainer._train, os.fsync = noted_epoch, noted_training, noted_write
    os.chdir(NOTES / f"machine-{RANK}")  # the ranks share no folder
    status = train.main()
    (NOTES / f"rank-{RANK}.json").write_text(json.dumps(notes))
    sys.exit(status)
