"""A plain PyTorch trainer. Streaming and compression are set in the job's configs, not here."""

import digits_task
import torch
from nvflare.client.tracking import SummaryWriter

from nvflare_tensor_stream import client
from nvflare_tensor_stream.mx import get_logger, set_seed


def main() -> None:
    args = digits_task.argument_parser(__doc__).parse_args()

    site = client.site_name()
    index = digits_task.site_index(site, args.sites)
    logger, writer = get_logger("digits", console_output=False), SummaryWriter()
    set_seed(args.seed * args.sites + index)
    torch.set_num_threads(1)  # the model is too small to gain from more, and simulated sites share the cores

    share, validation, test = digits_task.site_splits(args, site)
    batches = digits_task.endless_batches(share)
    model = digits_task.Net(features=args.features, hidden=args.hidden, classes=args.classes)
    logger.info("%s trains on %d samples", site, len(share))

    while task := client.receive(model):
        metrics, tested = digits_task.evaluate(model, validation), digits_task.evaluate(model, test)
        for name, value in metrics.items():
            writer.add_scalar(name, value, task.current_round)
        logger.info("%s, round %d: the global model's accuracy is %.3f", site, task.current_round, metrics["accuracy"])

        digits_task.train(model, batches, args.steps, args.learning_rate)
        digits_task.save_test_figures(task.current_round, test, tested, digits_task.evaluate(model, test))
        client.send(model, num_examples=len(share), metrics=metrics)


if __name__ == "__main__":
    main()
