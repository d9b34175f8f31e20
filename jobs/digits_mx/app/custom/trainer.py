"""A trainer that packs its own update, on the device that it trains on. `MXUnpackFilter` restores it on the server."""

import argparse

import digits_task
import nvflare.client as flare
import torch
from nvflare.client.tracking import SummaryWriter

from nvflare_tensor_stream import mx


def pack_update(trained: dict, received: dict, residuals: dict, format: str) -> dict:
    """The change to each tensor. What packing loses is kept in `residuals`, and goes out with the next update."""
    update = {}
    for name, weights in trained.items():
        change = weights - received[name].to(weights.device)
        if change.is_floating_point() and change.numel() >= 1024:
            change += residuals.get(name, 0)
            update[name] = mx.quantize(change, format, scale_rule="best")
            residuals[name] = change - update[name].dequantize()
        else:
            update[name] = change.cpu()
    return mx.to_params(update)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=2, help="how many sites share the training images")
    parser.add_argument("--steps", type=int, default=100, help="batches a round")
    parser.add_argument("--learning-rate", type=float, default=0.03)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--format", default="mxfp4")
    args = parser.parse_args()

    flare.init()
    site = flare.get_site_name()
    index = digits_task.site_index(site, args.sites)
    logger, writer = mx.get_logger("digits_mx", console_output=False), SummaryWriter()
    mx.set_seed(args.seed * args.sites + index)
    torch.set_num_threads(1)  # the model is too small to gain from more, and simulated sites share the cores

    train_set, held_out = digits_task.load_splits()
    share = digits_task.site_share(train_set, index, args.sites)
    batches, model = digits_task.endless_batches(share), digits_task.Net()
    residuals: dict[str, torch.Tensor] = {}
    logger.info("%s trains on %d of %d images", site, len(share), len(train_set))

    while flare.is_running():
        task = flare.receive()
        model.load_state_dict(task.params)
        metrics = digits_task.evaluate(model, held_out)
        for name, value in metrics.items():
            writer.add_scalar(name, value, task.current_round)
        logger.info("%s, round %d: the global model's accuracy is %.3f", site, task.current_round, metrics["accuracy"])

        digits_task.train(model, batches, args.steps, args.learning_rate)
        update = pack_update(model.state_dict(), task.params, residuals, args.format)
        # FedAvg weights each result by this number.
        meta = {"NUM_STEPS_CURRENT_ROUND": len(share)}
        flare.send(flare.FLModel(params=update, params_type=flare.ParamsType.DIFF, metrics=metrics, meta=meta))


if __name__ == "__main__":
    main()
