"""Past policies, the results of their games, and opponents drawn from them."""

from rlstash.pool.member import Member
from rlstash.pool.payoffs import Payoffs
from rlstash.pool.pool import Pool
from rlstash.pool.slot import Slot

__all__ = ["Member", "Payoffs", "Pool", "Slot"]
