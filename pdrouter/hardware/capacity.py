"""What a worker takes on at once. The simulated and the emulated worker both keep to this."""

from dataclasses import dataclass

from pdrouter.hardware.profile import Profile

MAX_RUNNING = 1024
PREFILL_BUDGET = 8192  # Prompt tokens in one step.


@dataclass(frozen=True, slots=True)
class WindowKv:
    """The KV of sliding-window layers, counted in tokens of the other layers' KV."""

    span: int = 0
    layers: int = 0
    full_layers: int = 1

    @classmethod
    def of(cls, profile: Profile) -> "WindowKv":
        if (model := profile.model) is None or model.window is None:
            return cls()
        return cls(model.window.tokens, model.window.layers, model.full_layers)

    def tokens(self, length: int) -> int:
        """What a sequence of this length holds besides its own tokens."""
        return -(-self.layers * min(length, self.span) // self.full_layers)

    def longest(self, kv_tokens: int) -> int:
        """The longest sequence that fits so much memory."""
        all_in_window = kv_tokens * self.full_layers // (self.full_layers + self.layers)
        return max(all_in_window, kv_tokens - self.tokens(self.span))
