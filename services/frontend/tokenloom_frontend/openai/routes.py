"""The routes that take a body and run the model."""

from tokenloom_frontend.openai.chat import ChatExchange
from tokenloom_frontend.openai.completions import CompletionExchange
from tokenloom_frontend.openai.exchange import Exchange
from tokenloom_frontend.openai.responses import ResponsesExchange
from tokenloom_frontend.openai.retrieval import CohereRerankExchange, EmbeddingsExchange, RerankExchange

ROUTES: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatExchange,
    "/v1/completions": CompletionExchange,
    "/v1/responses": ResponsesExchange,
    "/v1/embeddings": EmbeddingsExchange,
    # Jina's path, Cohere's newer one, and vLLM's.
    **dict.fromkeys(("/v1/rerank", "/rerank"), RerankExchange),
    "/v2/rerank": CohereRerankExchange,
}
