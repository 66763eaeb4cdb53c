"""The strength of each part of the adaptation. The defaults are the same for every model and site."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    """Zero or False switches a part off, which is how the ablation is run."""

    blend: float = 0.4
    """How far the stem's statistics move from the source's toward the site's."""
    class_correction: bool = True
    """Compare the site with source images of the same classes, and blend less when one class dominates."""
    exposure: bool = True
    """Stretch a frame whose range is far narrower than the source's."""
    audit: bool = True
    """Let the frozen model answer while adapting costs the dominant class frames."""
    vote_weight: float = 1.4
    crowding_weight: float = 1.5
    """How hard a class is held back for having more than its share of the memory."""
    swelling_weight: float = 8.0
    """How hard a class is held back for having far more frames than the classifier alone gave it."""
    detail_weight: float = 0.55
    """Weight of an earlier stage's features beside the pooled ones."""
    step_size: float = 1.5
    step_limit: float = 1.0
    """A factor on the bundle's longest step for each tensor."""
    instance_weight: float = 0.2
    replay_weight: float = 0.2
    rare_class_caution: bool = True
    """Let site evidence overrule a class only as far as the memory knows that class."""
    scale_by_shift: bool = True
    """Weaken the vote and the head where the site looks like the source."""
    skip_repeats: bool = True
    skip_unknown: bool = True
    follow_drift: bool = True
    guard: bool = True
