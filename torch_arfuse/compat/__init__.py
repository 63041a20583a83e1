"""Every private torch name that the project uses, and every difference between torch versions."""

from .autograd import (
    accumulator,
    at_end_of_backward,
    backward_id,
    in_backward,
    is_captured,
    is_lookup,
    will_run,
)
from .ddp import DdpInternals
from .ending import after_reducers_wait, before_reducers_wait
from .groups import (
    AllgatherOptions,
    all_gather_single,
    backend_name,
    coalesced,
    end_with,
    let_gloo_finish_before_exit,
    nccl_errors_raise,
    private_group,
    reduce_scatter_single,
    set_timeout,
    store_of,
    timeout_of,
)
from .modules import (
    MODULE_TABLES,
    NO_BUFFER_SYNC,
    batch_norm_backward,
    remove_reducer_hooks,
    storage_id,
    tree_map_only,
)
from .progress import ReducerProgress
from .reducer import Buckets
from .subclasses import (
    held_by_python,
    hollow,
    in_checkpoint,
    revived,
    saved_tensors_hook,
    version_of,
    without_dispatch_modes,
)
from .tensors import (
    MODULE_PARAMETERS,
    check_and_unscale_,
    chunk_cat,
    foreach_mul_,
    foreach_zero_,
    leaves,
    plain,
    raw_stream,
    storage_users,
    unobserved,
    with_version,
    without_subclass_hooks,
)
from .tracing import (
    MODULE_HOOK_TABLES,
    FakeCopyMode,
    FakeTensorMode,
    TorchDispatchMode,
    anything_was_compiled,
    compiled_code_runs_eagerly,
    fake_tensor_mode,
    find_tensors,
    isolated,
    label,
    not_compiled,
    uncompiled,
)
