"""From settings to the tiers behind an engine's pool."""

from tokenloom_common.failures import StartupError
from tokenloom_common.settings import ExecutorSettings
from tokenloom_executor.cache.tiers.client import StoreClient
from tokenloom_executor.cache.tiers.host import HostTier
from tokenloom_executor.cache.tiers.opening import MEGABYTE
from tokenloom_executor.cache.tiers.store import Store
from tokenloom_executor.cache.tiers.tiers import Tiers
from tokenloom_executor.engine import Engine

# What a store is read and written through, when there is no --kv-host-megabytes.
BUFFER_MEGABYTES = 256
# Of each kind. Reading and writing may each hold half of the slots.
_FEWEST_SLOTS = 2


def attach_tiers(engine: Engine, settings: ExecutorSettings, store: Store | None) -> None:
    if not (settings.kv_host_megabytes or store):
        return
    runner, cache = engine.runner, engine.scheduler.cache
    memory, pools = runner.pool_memory(), [cache.pool, *([cache.states] if cache.states else [])]
    # Blocks and recurrent states get equal shares, as they do in the pool.
    share = (settings.kv_host_megabytes or BUFFER_MEGABYTES) * MEGABYTE // len(pools)
    if settings.kv_host_megabytes and share < (least := _FEWEST_SLOTS * max(memory.sizes)):
        needed = -(-least * len(pools) // MEGABYTE)
        raise StartupError(f"--kv-host-megabytes must be at least {needed} for this model")
    host = HostTier(memory, pools, [max(_FEWEST_SLOTS, share // size) for size in memory.sizes])
    # The layout depends on --context-length, which the fingerprint doesn't cover.
    identity = f"{runner.facts.arithmetic}\n{cache.layout}\n{list(memory.sizes)}"
    timeout = settings.kv_store_timeout_seconds
    client = StoreClient(store, runner.facts.fingerprint, identity, timeout) if store else None
    eager, pool_size = bool(settings.kv_host_megabytes), sum(pool.total for pool in pools)
    cache.attach(tiers := Tiers(host, client, engine.wake, eager, pool_size))
    engine.chores.append(tiers.pump)
