"""What the server tells a client with each streamed task."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Struct


class Ticket(Struct, frozen=True):
    token: str  # a secret that opens this task's transfers, and no others
    run: str  # differs each time a server starts a job, so that nothing stored for another run is used
    training: bool
    message_bytes: int  # the largest message that both ends can send
    error: Annotated[float, Meta(gt=0, lt=1)]  # the share of an update that `compact` may lose
    hub_model: str  # the name on the Hugging Face Hub of the model that the job started from, or empty
    # To save its memory, the server may limit the bytes in flight each way beyond those that fill the link.
    slack_bytes: Annotated[int, Meta(ge=0)] = 0  # 0 if the server sets no limit
    outlined: bool = False  # the upload is to start with an outline, since the server folds it as it arrives
    ahead: str = ""  # the token that opens the next model's tensors during the upload, if the site may have them
