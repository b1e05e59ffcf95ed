"""The routes that tokend and vLLM share."""

FINGERPRINT = "/inference/v1/render_fingerprint"
COUNT_TOKENS = "/v1/messages/count_tokens"
# By the name of the API.
RENDER = {
    "chat": "/v1/chat/completions/render",
    "completions": "/v1/completions/render",
    "messages": "/v1/messages/render",
    "responses": "/v1/responses/render",
}
