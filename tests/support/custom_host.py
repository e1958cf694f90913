"""A trainer that stepwatch has no adapter for, written on the public host interface alone."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from stepwatch.integrations.host import Host


def fit(job, step, options):
    host, optimizer = Host(job.callbacks, **options), job.optimizer(job.model)
    model = DistributedDataParallel(job.model) if dist.is_initialized() else job.model
    scaler = torch.amp.GradScaler("cpu", init_scale=job.scale or 1.0, enabled=bool(job.scale))
    parts = {"model": job.model, "optimizer": optimizer, "scaler": scaler, "host": host}
    parts |= {"loader": job.loader} if hasattr(job.loader, "state_dict") else {}
    saved = torch.load(f"{job.resume}/custom.pt") if job.resume else {"at": (0, 0, 0)}
    epoch, steps, count = saved.pop("at")
    for name, state in saved.items():
        parts[name].load_state_dict(state)

    def evaluate():
        for batch in host.batches(job.eval_loader, "eval"):
            with torch.no_grad():
                loss, outputs = step(job.model, batch)
            host.supply(outputs, loss)

    host.start(model, [optimizer], scaler=scaler)
    try:
        while epoch != job.epochs and steps != job.max_steps:
            for batch in host.batches(job.loader):
                count, (loss, outputs) = count + 1, step(model, batch)
                host.supply(outputs)
                scaler.scale(host.weigh(loss, job.window) / job.window).backward()
                last = hasattr(job.loader, "__len__") and count == len(job.loader)
                if count % job.window == 0 or last:
                    host.gradients_ready()
                    if job.clip:
                        torch.nn.utils.clip_grad_norm_(model.parameters(), job.clip)
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()
                    steps += 1
                    if job.save and steps == job.save[1]:
                        saved = {name: part.state_dict() for name, part in parts.items()}
                        if host.state.ranks.rank == 0:
                            saved["at"] = epoch, steps, count
                            torch.save(saved, f"{job.save[0]}/custom.pt")
                if job.eval_every and count % job.eval_every == 0:
                    evaluate()
                if steps == job.max_steps:
                    break
            epoch, count = epoch + 1, 0
            if job.eval_loader is not None and not job.eval_every:
                evaluate()
    except BaseException as error:
        host.fail(error)
        raise
    host.finish()
