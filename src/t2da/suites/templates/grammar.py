"""Model-written filler phrases."""

from random import Random

from t2da.data.strings import expand_template

# Several contain a distractor: a direction word or a number unrelated to the task.
PREFIXES = (
    "{please|could you|can you|would you|will you|kindly|now|next,|ok,|hey robot,|hello!|hi there,|"
    "i want you to|"
    "i need you to|i'd like you to|try to|your task is to|task:|mission:|let's|just|so,|well,|uh,|"
    "hmm,|er, i guess|"
    "right, so|all right,|hurry up and|wake up and|listen up:|calm down and|quickly|slowly|carefully|"
    "would you mind trying to|if you don't mind,|when you get a chance,|do me a favour and|"
    "sorry to bother you, but|"
    "i'm not sure, but i believe you should|good morning.|change of plan:|the operator says:|attention!|"
    "we have little time left, so|one more thing:|robot {1|2|3|7},|step {1|2|4}:|order {12|305|48}:|"
    "{the boss|my friend|the map|this note} {says|tells me|suggests} you {should|must|could}|"
    "{a visitor|the team|somebody} is {waiting|stuck|calling}.|the {battery|floor|weather} is {fine|"
    "wet|low} today.}"
)
SUFFIXES = (
    "{, please|, thanks|. Thank you!|. Cheers| now| for me| if you can|, ok?|, right?|, all right?|"
    " right away|"
    " right now| as fast as you can| and stop| and stay there| and wait|, then stop|, i think|, i guess|"
    ", if that makes sense|. Hurry up!|. Don't give up|. Then power down|. Good luck| from the start| asap|"
    ". That's the one|. Got it?|, and report back|. {Pick up|Grab|Check|Clean} {the|that} {tool|key|"
    "sample} there|"
    ". {It|That} is where {we|they|the others} {left it|will meet|are working}}"
)


def add_filler(template: str, rng: Random) -> str:
    prefix = PREFIXES if rng.random() < 0.4 else ""
    suffix = SUFFIXES if rng.random() < 0.3 else ""
    text = expand_template(f"{prefix} {template}{suffix}{{|||.|.|!|?}}", rng).strip()
    return rng.choice((text, text, text[:1].upper() + text[1:], text[:1].upper() + text[1:], text.upper()))
