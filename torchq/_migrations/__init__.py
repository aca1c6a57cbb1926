"""Opens what earlier releases stored. Each migration acts only on what is in an earlier form."""

from torchq._migrations import pickles, state_dicts
from torchq.nn._state import PICKLE_MIGRATIONS, STATE_MIGRATIONS

pickles.register_old_paths()
PICKLE_MIGRATIONS.append(pickles.upgrade_module)
STATE_MIGRATIONS.append(state_dicts.upgrade_state)
