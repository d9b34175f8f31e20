"""An ordinary Client API trainer. Streaming and compression are set in the job's configs, not here."""

import digits_task
import nvflare.client as flare
import torch
from nvflare.client.tracking import SummaryWriter

from nvflare_tensor_stream.mx import get_logger, set_seed


def main() -> None:
    args = digits_task.argument_parser(__doc__).parse_args()

    flare.init()
    site = flare.get_site_name()
    index = digits_task.site_index(site, args.sites)
    logger, writer = get_logger("digits", console_output=False), SummaryWriter()
    set_seed(args.seed * args.sites + index)
    torch.set_num_threads(1)  # the model is too small to gain from more, and simulated sites share the cores

    share, validation, test = digits_task.site_splits(args, site)
    batches = digits_task.endless_batches(share)
    model = digits_task.Net(features=args.features, hidden=args.hidden, classes=args.classes)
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
        # FedAvg weights each result by this number.
        meta = {"NUM_STEPS_CURRENT_ROUND": len(share)}
        flare.send(flare.FLModel(params=model.state_dict(), metrics=metrics, meta=meta))


if __name__ == "__main__":
    main()
