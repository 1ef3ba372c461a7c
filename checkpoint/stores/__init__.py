"""The models that are on this machine already, in the stores of Hugging Face, Ollama and LM Studio.

They are read in place, and nothing here writes to a store or uses the network. A store is a module with `find_models`.
"""

from vsgl.checkpoint.stores import hugging_face, lm_studio, ollama
from vsgl.checkpoint.stores.stored import StoredModel

STORES = (hugging_face, ollama, lm_studio)  # If two have the same name, it means the model of the earlier one.


def find_stored_models() -> list[StoredModel]:
    return [model for store in STORES for model in store.find_models()]
