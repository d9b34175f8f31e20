"""A stock Client API trainer, which knows nothing of streaming."""

import nvflare.client as flare
import torch
from arithmetic import WEIGHTS, step
from nvflare.app_common.app_constant import AlgorithmConstants

flare.init()
site, last = flare.get_site_name(), None
while flare.is_running():
    model = flare.receive()
    if flare.is_submit_model():
        flare.send(flare.FLModel(params=last))
        continue
    name = min(model.params)
    metrics = {"accuracy": float(torch.as_tensor(model.params[name]).double().sum())}
    if flare.is_evaluate():
        flare.send(flare.FLModel(metrics=metrics))
        continue
    params, meta = model.params, {"NUM_STEPS_CURRENT_ROUND": WEIGHTS[site]}
    if AlgorithmConstants.SCAFFOLD_CTRL_GLOBAL in model.meta:
        params[name] += torch.as_tensor(model.meta[AlgorithmConstants.SCAFFOLD_CTRL_GLOBAL][name])
        meta[AlgorithmConstants.SCAFFOLD_CTRL_DIFF] = {name: step(site, "control").numpy()}
    if name in ("differences", "gathered", "optimised"):
        params = {key: step(site, model.current_round) * (key == name) for key in params}
        flare.send(flare.FLModel(params=params, params_type="DIFF", meta=meta, metrics=metrics))
    else:
        params[name] += step(site, model.current_round)
        last = dict(params)
        flare.send(flare.FLModel(params=params, meta=meta, metrics=metrics))
