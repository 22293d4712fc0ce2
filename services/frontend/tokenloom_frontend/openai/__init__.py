"""OpenAI's bodies and answers, to and from the API's messages. It knows neither HTTP nor the core."""
