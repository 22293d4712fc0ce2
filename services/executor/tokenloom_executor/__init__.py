"""The model half of Tokenloom: weights, KV pages and the step loop. It sees ids, never text."""
