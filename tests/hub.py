"""A Hugging Face Hub cache of the tests' own, so that a model has a name and nothing is downloaded."""


def revision(cache, name, letter="a"):
    """An empty folder for a model's files. The last one made is the model's main branch."""
    model, commit = cache / f"models--{name.replace('/', '--')}", letter * 40
    (folder := model / "snapshots" / commit).mkdir(parents=True)
    (model / "refs").mkdir(exist_ok=True)
    (model / "refs/main").write_text(commit)
    return folder
