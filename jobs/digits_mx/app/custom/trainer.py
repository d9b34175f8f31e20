"""A trainer that packs its own update, on the device that it trains on. `MXUnpackFilter` restores it on the server."""

import digits_task
import nvflare.client as flare
import torch
from nvflare.client.tracking import SummaryWriter

from nvflare_tensor_stream import mx


def pack_update(trained: dict, received: dict, residuals: dict, format: str) -> dict:
    """Returns each tensor's change, packed if it is large. `residuals` carries packing's loss to the next update."""
    update = {}
    for name, weights in trained.items():
        change = weights - received[name].to(weights.device)
        if change.is_floating_point() and change.numel() >= 1024:
            change += residuals.get(name, 0)
            # This uses torch operations, as on a GPU: a model this small gains nothing from compiling CPU kernels.
            update[name] = mx.quantize(change, format, scale_rule="best", kernels=False)
            residuals[name] = change - update[name].dequantize(kernels=False)
        else:
            update[name] = change.cpu()
    return mx.to_params(update)


def main() -> None:
    parser = digits_task.argument_parser(__doc__)
    parser.add_argument("--format", default="mxfp4")
    args = parser.parse_args()

    flare.init()
    site = flare.get_site_name()
    index = digits_task.site_index(site, args.sites)
    logger, writer = mx.get_logger("digits_mx", console_output=False), SummaryWriter()
    mx.set_seed(args.seed * args.sites + index)
    torch.set_num_threads(1)  # the model is too small to gain from more, and simulated sites share the cores

    share, validation, test = digits_task.site_splits(args, site)
    batches = digits_task.endless_batches(share)
    model = digits_task.Net(features=args.features, hidden=args.hidden, classes=args.classes)
    residuals: dict[str, torch.Tensor] = {}
    logger.info("%s trains on %d samples", site, len(share))

    while flare.is_running():
        task = flare.receive()
        model.load_state_dict(task.params)
        metrics, tested = digits_task.evaluate(model, validation), digits_task.evaluate(model, test)
        for name, value in metrics.items():
            writer.add_scalar(name, value, task.current_round)
        logger.info("%s, round %d: the global model's accuracy is %.3f", site, task.current_round, metrics["accuracy"])

        digits_task.train(model, batches, args.steps, args.learning_rate)
        digits_task.save_test_figures(task.current_round, test, tested, digits_task.evaluate(model, test))
        update = pack_update(model.state_dict(), task.params, residuals, args.format)
        # FedAvg weights each result by this number.
        meta = {"NUM_STEPS_CURRENT_ROUND": len(share)}
        flare.send(flare.FLModel(params=update, params_type=flare.ParamsType.DIFF, metrics=metrics, meta=meta))


if __name__ == "__main__":
    main()
