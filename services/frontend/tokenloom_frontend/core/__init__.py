"""A request from admission to its last delta. It takes the API's messages, and knows no transport."""
