"""Meta-World's instructions from the paper's Table 4, and model-written paraphrase templates."""

from collections.abc import Mapping
from random import Random

from t2da.data.strings import expand_template
from t2da.data.tasks import Split
from t2da.suites.templates.metaworld_vision import INSTRUCTIONS

_THE = "{|the |the |the |a |that }"
_PRESS, _TURN = "{press|press|push|hit|depress}", "{rotate|turn|twist|swing|spin}"
_SLIDE, _PLATE = "{slide|slide|push|move|shove}", "{plate|plate|puck|dish|disc}"
_HANDLE = _THE + "{handle|handle|lever}"
_ABOVE = "{from top|from the top|from above|straight down|down|downwards}"
_AROUND = (
    f"{{bypass|bypass|avoid|get around|go past|get over|dodge}} {_THE}{{wall|wall|barrier|obstacle}} and"
)
_BACK, _SIDE = "{back|backwards|towards you|out}", "{side|sideways|to the side|across}"

# For each scene, the paper's instruction and a paraphrase template.
TRAINING = {
    "faucet-close": (
        "rotate faucet clockwise",
        f"{{{_TURN} {_THE}{{faucet|tap|valve}} {{clockwise|clockwise|shut|off}}|"
        f"{{close|shut off|turn off}} {_THE}{{faucet|tap}}}}",
    ),
    "door-lock": (
        "lock door by rotating clockwise",
        f"{{lock {_THE}door{{| by {{rotating|turning}} {{|the knob }}clockwise}}|"
        f"{_TURN} {_THE}{{lock|latch|door knob}} clockwise}}",
    ),
    "door-unlock": (
        "unlock door by rotating counter-clockwise",
        f"{{unlock {_THE}door{{| by {{rotating|turning}} {{|the knob }}counter-clockwise}}|"
        f"{_TURN} {_THE}{{lock|latch|door knob}} {{counter-clockwise|anticlockwise}}}}",
    ),
    "window-close": (
        "push and close window",
        f"{{{{|push and |slide and }}{{close|shut}} {_THE}window|{_SLIDE} {_THE}window {{shut|closed}}}}",
    ),
    "window-open": (
        "push and open window",
        f"{{{{|push and |slide and }}open {_THE}window|{_SLIDE} {_THE}window open}}",
    ),
    "coffee-button": (
        "push button on coffee machine",
        f"{{{_PRESS} {_THE}button on {_THE}coffee {{machine|maker}}|{_PRESS} {_THE}coffee button|"
        f"{{start|switch on}} {_THE}coffee {{machine|maker}}}}",
    ),
    "drawer-open": (
        "open drawer",
        f"{{{{|pull and }}open {_THE}drawer|{{pull|slide}} {_THE}drawer {{open|out}}}}",
    ),
    "door-open": (
        "open door with revolving joint",
        f"{{open {_THE}{{|hinged }}door{{| with {_THE}revolving joint}}|{{pull|swing}} {_THE}door open}}",
    ),
    "button-press": ("press button", f"{_PRESS} {_THE}button{{|| in| from the front| forwards}}"),
    "button-press-topdown": ("press button from top", f"{_PRESS} {_THE}button {_ABOVE}"),
    "button-press-topdown-wall": (
        "bypass wall and press button from top",
        f"{_AROUND} {_PRESS} {_THE}button {_ABOVE}",
    ),
    "button-press-wall": (
        "bypass wall and press button",
        f"{_AROUND} {_PRESS} {_THE}button{{|| in| from the front}}",
    ),
    "handle-press": (
        "press handle down",
        f"{{{{press|push|force}} {_HANDLE} {{down|downwards}}|{{lower|depress}} {_HANDLE}}}",
    ),
    "handle-pull": (
        "pull handle up",
        f"{{{{pull|lift|draw}} {_HANDLE} {{up|upwards}}|{{raise|lift}} {_HANDLE}}}",
    ),
    "plate-slide-back": ("slide plate back", f"{{{_SLIDE}|pull}} {_THE}{_PLATE} {_BACK}"),
    "plate-slide-side": ("slide plate side", f"{_SLIDE} {_THE}{_PLATE} {_SIDE}"),
    "plate-slide": ("slide plate", f"{_SLIDE} {_THE}{_PLATE}{{|| forwards| ahead| into the goal| in}}"),
    "plate-slide-back-side": ("slide plate back side", f"{{{_SLIDE}|pull}} {_THE}{_PLATE} {_BACK} {_SIDE}"),
}
TEST = {
    "faucet-open": "rotate faucet counter-clockwise",
    "drawer-close": "push and close drawer",
    "reach-wall": "bypass wall and reach goal",
    "handle-press-side": "press handle down sideways",
    "handle-pull-side": "Pull a handle up sideways",
    "hand-insert": "Insert the gripper into a hole",
}
VALIDATION = {scene: text for scene, text in INSTRUCTIONS.items() if scene not in TRAINING | TEST}
FAMILIES = {
    "order": "{||||please |now |next, |ok, |robot, |could you |can you |i need you to |try to |"
    "your task is to |task: |just |go and |use the {arm|hand|gripper} to }"
    "@{||||, please| now|, thanks| for me| carefully}{||.|!}",
    "form": "{Job card: @|STATION 4 // @|To do before the shift ends - @}",
    # These two follow the styles of the paper's Appendix H.
    "noisy": "Um, I think you should, like, @… or something?",
    "conversational": "Hey, would you be so kind as to @? Thanks!",
}
FAMILY_SPLITS: Mapping[Split, tuple[str, ...]] = {
    "train": ("order",),
    "validation": ("form",),
    "test": ("noisy", "conversational"),
}


def write_instruction(scene: str) -> str:
    return TRAINING[scene][0] if scene in TRAINING else (TEST | VALIDATION).get(scene, scene)


def write_paraphrase(family: str, scene: str, rng: Random) -> str:
    command = TRAINING[scene][1] if scene in TRAINING else write_instruction(scene).lower()
    return expand_template(FAMILIES[family].replace("@", command), rng)
