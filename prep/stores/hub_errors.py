"""Turns the errors of the Hugging Face clients into messages that say what to do."""

from prep.core.errors import one_line

_LOG_IN = "run `hf auth login` or set HF_TOKEN"
ACCESS_DENIED = f"access is refused. If it is gated, ask for access; then {_LOG_IN}"


def http_status(error: BaseException) -> int | None:
    """Return the HTTP status behind a client's error, if the hub answered."""
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next(filter(None, (getattr(each, "status_code", None) for each in responses)), None)


def is_missing_file(error: BaseException) -> bool:
    """Tell whether the repository and the revision exist, but the requested file does not."""
    from huggingface_hub import errors

    larger = errors.RepositoryNotFoundError, errors.RevisionNotFoundError
    return http_status(error) == 404 and not isinstance(error, larger)


def explain_hub_error(error: BaseException, kind: str, name: str) -> str:
    """Return the cause and the remedy for an error about the repository `name`, a model or a dataset."""
    from huggingface_hub import errors

    # `datasets` re-raises the hub's errors under its own types, and keeps only their text.
    if isinstance(error, errors.GatedRepoError) or "gated dataset" in str(error):
        page = f"https://huggingface.co/{'' if kind == 'model' else kind + 's/'}{name}"
        return f"it is gated. Ask for access at {page}. Accept its terms there, then {_LOG_IN}"
    if isinstance(error, errors.HFValidationError):
        return "it is not a valid hub id. Check the spelling"
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such revision. Name a branch, a tag or a commit"
    if isinstance(error, errors.RepositoryNotFoundError) or http_status(error) in (401, 403):
        return f"the hub has no such {kind}. Check the spelling; if it is private or gated, {_LOG_IN}"
    if is_missing_file(error):
        return "it has no such file or folder. Check the spelling of the id and the revision"
    if isinstance(error, errors.LocalEntryNotFoundError):
        return (
            "it is not in the Hugging Face cache and cannot be fetched. Run once with a network "
            "and without HF_HUB_OFFLINE, or point HF_HOME at a cache that has it"
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set. Unset it"
    if "scripts are no longer supported" in str(error):
        return "it is a script, and prep runs no remote code. Try dataset.revision=refs/convert/parquet"
    return f"{one_line(error).rstrip('.')} ({type(error).__name__})"
