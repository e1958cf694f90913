"""Each rank has an expert of its own under the same name, which stepwatch has to be told.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/sharded_experts.py
"""

import torch
import torch.distributed as dist
from torch import nn

import stepwatch as sw
from stepwatch.integrations.loop import LoopAdapter


def main():
    model = nn.ModuleDict({"expert": nn.Linear(1, 1, bias=False)})
    nn.init.constant_(model.expert.weight, 3 + dist.get_rank())
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    for layouts in (None, {"expert.*": sw.Owned()}):
        stats = sw.TensorStats("param", ["l2", "replica_drift"])
        with LoopAdapter([stats], model=model, optimizer=optimizer, layouts=layouts) as loop:
            for x in loop.epoch([torch.ones(1)]):
                model.expert(x).sum().backward()
                optimizer.step()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
