"""The calls that read texts and write none: embedding, reranking and deciding."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, get_args

from plait.api.loaded import Loaded, each
from plait.engine.adapting import Scales
from plait.engine.embedding import Embedder, Floats, Item, Pooling, normalized
from plait.engine.engine import longest_sequence
from plait.engine.progress import progress_bar
from plait.errors import InputError, UnsupportedError
from plait.media.picture import Picture

if TYPE_CHECKING:
    from plait.engine.deciding import Decider, Inquiry


class Scoring(Loaded):
    """That part of `Model`."""

    def embed(
        self,
        texts: str | Iterable[str | list[int]],
        *,
        pooling: Pooling | None = None,
        normalize: bool | None = None,
        truncate: bool = False,
        adapters: Scales | None = None,
    ) -> Floats:
        """float32 [texts, width]. `pooling` and `normalize` default to the model's own, else "last" and True."""
        own = self.description.pooling
        if pooling is None and own == "rank":
            raise UnsupportedError(f"{self.name} is a reranker: rerank with it, or name a pooling to embed anyway")
        chosen: Any = ("last" if own == "none" else own) if pooling is None else pooling
        if chosen not in get_args(Pooling):
            raise InputError(f'pooling must be "mean", "cls" or "last", not {pooling!r}')
        scales, listed = self._scales(adapters), [texts] if isinstance(texts, str) else texts
        items = [item.adapted(scales) for item in self.embedding_inputs(listed, truncate=truncate)]
        with progress_bar("Embedding", len(items), shown=not self._setup.quiet, delay=1) as advance:
            vectors = self._embedder.embed(items, chosen, advance)
        return normalized(vectors) if (self.description.normalize if normalize is None else normalize) else vectors

    def embedding_inputs(self, texts: Iterable[str | list[int]], *, truncate: bool = False) -> list[Item]:
        """What `embed` would read for each text or list of token ids, checked."""
        embedder = self._embedder
        return each("texts", texts, lambda text: embedder.text(text, truncate))

    def rerank(
        self, query: str, documents: Iterable[str], *, truncate: bool = False, adapters: Scales | None = None
    ) -> Floats:
        """Each document's raw score for the query, in the order given. Higher is more relevant."""
        scales = self._scales(adapters)
        items = [item.adapted(scales) for item in self.reranking_inputs(query, documents, truncate=truncate)]
        with progress_bar("Reranking", len(items), shown=not self._setup.quiet, delay=1) as advance:
            return self._embedder.score(items, advance)

    def reranking_inputs(self, query: str, documents: Iterable[str], *, truncate: bool = False) -> list[Item]:
        """What `rerank` would read for each document, checked."""
        if self.description.pooling != "rank":
            raise UnsupportedError(f"{self.name} is not a reranker: it has no classification head")
        embedder = self._embedder
        return each("documents", documents, lambda document: embedder.pair(query, document, truncate))

    def decide(
        self,
        state: object,
        questions: Mapping[str, Mapping[str, Any]],
        *,
        images: Iterable[object] = (),
        adapters: Scales | None = None,
    ) -> dict[str, dict[str, Any]]:
        """A decision model's answer to each question about the state, under its name. See docs/decisions.md."""
        inquiry, answers = self.inquiry(state, questions, images=images, adapters=adapters), {}
        with progress_bar("Deciding", len(inquiry.names), shown=not self._setup.quiet, delay=1) as advance:
            for step in inquiry.steps:
                answers.update(self.decider.run(step))
                advance(len(step.asked))
        return {name: answers[name] for name in inquiry.names}

    def inquiry(
        self, state: object, questions: object, *, images: Iterable[object] = (), adapters: Scales | None = None
    ) -> "Inquiry":
        """What `decide` would compute, checked, for callers that hand its steps to `decider` themselves."""
        decider = self.decider
        sights = each("images", images, lambda image: self._eyes.look(Picture.of(image)))
        return decider.inquiry(state, questions, sights, self._scales(adapters))

    @property
    def decider(self) -> "Decider":
        from plait.engine.deciding import Decider

        if not (decision := self.description.decision):
            raise UnsupportedError(f"{self.name} is not a decision model")
        with self._making_decider:
            # Two would each take the context for their own.
            if not self._decider:
                own = (
                    [self.load_adapter(self.description.checkpoint.path / decision.adapter)] if decision.adapter else []
                )
                self._decider = Decider(self._context, self.tokenizer, decision, dict.fromkeys(own, 1.0))
        return self._decider

    @cached_property
    def _embedder(self) -> Embedder:
        if self.description.decision:
            raise UnsupportedError(f"{self.name} is a decision model: it answers `decide`, and embeds nothing")
        # A decoder stores what it embeds, which must not disturb the engine's sequences.
        context = self.context(self._context.size) if self.description.causal else self._context
        limit = min(longest_sequence(context), self._setup.context_size or self.description.max_length)
        return Embedder(context, self.tokenizer, limit)
