"""An ordinary Client API trainer. Streaming and compression are set in the job's configs, not here."""

import argparse

import digits_task
import nvflare.client as flare
import torch
from nvflare.client.tracking import SummaryWriter

from nvflare_tensor_stream.mx import get_logger, set_seed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=2, help="how many sites share the training images")
    parser.add_argument("--steps", type=int, default=100, help="batches a round")
    parser.add_argument("--learning-rate", type=float, default=0.03)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    flare.init()
    site = flare.get_site_name()
    index = digits_task.site_index(site, args.sites)
    logger, writer = get_logger("digits", console_output=False), SummaryWriter()
    set_seed(args.seed * args.sites + index)
    torch.set_num_threads(1)  # the model is too small to gain from more, and simulated sites share the cores

    train_set, held_out = digits_task.load_splits()
    share = digits_task.site_share(train_set, index, args.sites)
    batches, model = digits_task.endless_batches(share), digits_task.Net()
    logger.info("%s trains on %d of %d images", site, len(share), len(train_set))

    while flare.is_running():
        task = flare.receive()
        model.load_state_dict(task.params)
        metrics = digits_task.evaluate(model, held_out)
        for name, value in metrics.items():
            writer.add_scalar(name, value, task.current_round)
        logger.info("%s, round %d: the global model's accuracy is %.3f", site, task.current_round, metrics["accuracy"])

        digits_task.train(model, batches, args.steps, args.learning_rate)
        # FedAvg weights each result by this number.
        meta = {"NUM_STEPS_CURRENT_ROUND": len(share)}
        flare.send(flare.FLModel(params=model.state_dict(), metrics=metrics, meta=meta))


if __name__ == "__main__":
    main()
