"""Files from the Hugging Face hub, taken from its cache without the network whenever they are there."""

import logging
from pathlib import Path

from prep.core.errors import InputUnavailable

log = logging.getLogger(__name__)


def cached_file(repo: str, name: str) -> Path:
    import huggingface_hub

    if isinstance(cached := huggingface_hub.try_to_load_from_cache(repo, name), str):
        return Path(cached)
    log.info("Fetching %s of %s from the hub.", name, repo)
    try:
        return Path(huggingface_hub.hf_hub_download(repo, name))
    except Exception as error:  # the client lets errors of several HTTP libraries through
        raise InputUnavailable(
            f"{name} of {repo} is not in the Hugging Face cache and cannot be fetched "
            f"({type(error).__name__}).\nRun once with a network and without HF_HUB_OFFLINE, "
            "or point HF_HOME at a cache that has it."
        ) from None
