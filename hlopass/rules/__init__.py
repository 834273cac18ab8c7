"""One rule for each op: its factors, and its form on one tile."""

from hlopass.rules.base import Placement, Rule, Site
from hlopass.rules.custom import register_rule
from hlopass.rules.registry import custom_call_rule, rule

__all__ = ["Placement", "Rule", "Site", "custom_call_rule", "register_rule", "rule"]
