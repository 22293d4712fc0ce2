"""Chooses the tokenizer and the chat template that the settings ask for."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

import structlog
from jinja2 import TemplateError

from tokenloom_common.failures import StartupError
from tokenloom_common.model_files import ModelFiles
from tokenloom_common.settings import FrontendSettings
from tokenloom_frontend.images.loading import load_processor
from tokenloom_frontend.text.chat.analysis import Analysis
from tokenloom_frontend.text.chat.renderer import ChatRenderer
from tokenloom_frontend.text.model import TextModel
from tokenloom_frontend.text.retrieval_settings import read_retrieval_settings
from tokenloom_frontend.text.sampling_defaults import recommended_sampling
from tokenloom_frontend.text.vocabulary import folder, gguf, tiktoken_ranks
from tokenloom_frontend.text.vocabulary.synthetic import synthetic_vocabulary
from tokenloom_frontend.text.vocabulary.tokenizer import UnencodableError, Vocabulary

log = structlog.get_logger()


def load_text(settings: FrontendSettings) -> TextModel:
    """Blocks while files download and load. Raises StartupError."""
    with _naming(f"the tokenizer of {settings.tokenizer or settings.model!r}"):
        files = ModelFiles(settings.model, settings.revision)
        retrieval = read_retrieval_settings(files)
        vocabulary = _vocabulary(settings, files, retrieval.lower_case)
        digest, recommended = files.config_digest(), recommended_sampling(files)
    with _naming(f"the chat template of {settings.chat_template or settings.model!r}"):
        if settings.chat_template:
            path = Path(settings.chat_template).expanduser()
            if path.suffix.lower() == ".json":
                raise ValueError("the file must hold the Jinja template itself, not JSON")
            source = path.read_text(encoding="utf-8-sig")
            vocabulary = dataclasses.replace(vocabulary, templates={"default": source})
        elif not vocabulary.templates:
            files.confirm_absent("chat_template.jinja", "; if it has none, give its folder as --model")
        images = None if settings.text_only else load_processor(files, settings.image_size)
        chats = ChatRenderer(vocabulary, settings.tool_format, images)
        if settings.chat_template and chats.drops_messages():
            raise ValueError("it never writes the content of `messages`")
    _log_format(settings.model, chats.usual)
    return TextModel(vocabulary, chats, digest, recommended, retrieval)


def _log_format(model: str, analysis: Analysis) -> None:
    form = analysis.syntax.form
    log.info(
        "output format" if analysis.origin else "no format of tool calls found: using the fallback",
        model=model,
        tool_calls=str(form.calls[0]),
        found_in=analysis.origin or None,
        tools_in="the template" if analysis.takes_tools else "a message",
        reasoning=form.reasoning and f"{form.reasoning.opening}...{form.reasoning.closing}",
    )


def _vocabulary(settings: FrontendSettings, files: ModelFiles, lower_case: bool) -> Vocabulary:
    eos_ids = folder.configured_eos_ids(files)
    if settings.tokenizer:
        vocabulary = _named_vocabulary(settings.tokenizer)
        if files.gguf:
            eos_ids = gguf.gguf_eos_ids(files.gguf.metadata)
            templates = vocabulary.templates or gguf.gguf_templates(files.gguf.metadata)
            vocabulary = dataclasses.replace(vocabulary, templates=templates)
        elif not vocabulary.templates:
            vocabulary = folder.configured(vocabulary, files)
    elif files.gguf:
        return gguf.gguf_vocabulary(files.gguf.metadata)
    elif settings.random_weights:
        if (size := folder.configured_vocab_size(files)) is None:
            raise ValueError("--random-weights needs a config.json with a vocab_size")
        return synthetic_vocabulary(size, eos_ids)
    else:
        vocabulary = folder.folder_vocabulary(files, lower_case)
    return dataclasses.replace(vocabulary, eos_ids=vocabulary.eos_ids + eos_ids)


def _named_vocabulary(name: str) -> Vocabulary:
    if not name.startswith("tiktoken:"):
        files = ModelFiles(name)
        return gguf.gguf_vocabulary(files.gguf.metadata) if files.gguf else folder.folder_vocabulary(files)
    name = name.removeprefix("tiktoken:")
    if name.lower().endswith(".json"):
        return tiktoken_ranks.described_encoding(Path(name).expanduser())
    return tiktoken_ranks.named_encoding(name)


@contextlib.contextmanager
def _naming(subject: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TemplateError, RecursionError, UnencodableError) as error:
        raise StartupError(f"can't load {subject}: {' '.join(str(error).split())}") from error
