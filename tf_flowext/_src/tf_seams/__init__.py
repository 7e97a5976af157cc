"""Every use of a private TensorFlow or Keras name. A test keeps them out of the other packages.

Each is declared as a `private.Name`, and looked up when it is first needed. One that is missing
costs speed, or fails its own feature with a `MissingNameError`: never the import, nor a result.
"""

from tf_flowext._src.tf_seams import custom_gradients
from tf_flowext._src.tf_seams.checkpoints import (
    Checkpointed,
    SavedInSlices,
    object_graph,
    slice_spec,
)
from tf_flowext._src.tf_seams.functions import (
    clustering_caller,
    eager_caller,
    flat_caller,
    redirect,
    replace_input,
)
from tf_flowext._src.tf_seams.layers import SavedModelChildren, keras_sublayers
from tf_flowext._src.tf_seams.optimizers import (
    DecaysAndSumsItself,
    keras_2_rate_config,
    keras_decays,
    keras_schedule,
    keras_variable_key,
    mark_keras_2_built,
    set_keras_2_rate,
    update_keras_2_loss_scale,
)
from tf_flowext._src.tf_seams.private import MissingNameError
from tf_flowext._src.tf_seams.runtime import (
    eagerly_on,
    global_seed,
    has_default_reduction,
    host_tensor,
    is_eager_dataset,
    uses_onednn,
)
from tf_flowext._src.tf_seams.steps import is_deterministic
from tf_flowext._src.tf_seams.tracing import (
    compiling_with_xla,
    differentiating_forward,
    have_tangents,
    headed_for_xla,
    mark_for_xla,
    saving,
    unconverted,
    why_destination_is_unknown,
    xla_knows,
    xla_scope,
)
from tf_flowext._src.tf_seams.variables import (
    AsksForHandle,
    create_plain_variable,
    empty_variable,
    keras_weight,
    plain_variable,
    zeroed_variable,
)

__all__ = [
    "AsksForHandle",
    "Checkpointed",
    "DecaysAndSumsItself",
    "MissingNameError",
    "SavedInSlices",
    "SavedModelChildren",
    "clustering_caller",
    "compiling_with_xla",
    "create_plain_variable",
    "custom_gradients",
    "differentiating_forward",
    "eager_caller",
    "eagerly_on",
    "empty_variable",
    "flat_caller",
    "global_seed",
    "has_default_reduction",
    "have_tangents",
    "headed_for_xla",
    "host_tensor",
    "is_deterministic",
    "is_eager_dataset",
    "keras_2_rate_config",
    "keras_decays",
    "keras_schedule",
    "keras_sublayers",
    "keras_variable_key",
    "keras_weight",
    "mark_for_xla",
    "mark_keras_2_built",
    "object_graph",
    "plain_variable",
    "redirect",
    "replace_input",
    "saving",
    "set_keras_2_rate",
    "slice_spec",
    "unconverted",
    "update_keras_2_loss_scale",
    "uses_onednn",
    "why_destination_is_unknown",
    "xla_knows",
    "xla_scope",
    "zeroed_variable",
]
