"""Downloads model files from the Hugging Face hub. A cached file is used without a network request."""

from pathlib import Path

from vsfg_pipeline.utils.errors import VsfgError


def download_hub_file(repo: str, filename: str) -> Path:
    """Return the local path of `filename` in the hub model `repo`, downloading the file if it is not cached."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(repo, filename)
        return Path(cached if isinstance(cached, str) else hf_hub_download(repo, filename))
    except Exception as error:  # The client raises hub, HTTP and OS errors.
        reason = str(error).strip().partition("\n")[0]
        raise VsfgError(
            f"Cannot fetch {filename} of the model '{repo}' from the Hugging Face hub: {reason} "
            "Check the name and the connection, or copy the hub cache (HF_HOME) from a computer that has the model."
        ) from error
