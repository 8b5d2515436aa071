"""Audit a language model on questions whose answer is planted in one of ten context sentences.

Needs the `text` extra, and downloads DistilGPT2 (350 MB) on the first run. It takes a few minutes
on one core. Writes planted-answers.html.
"""

import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer

import xaudit

MODEL_NAME = "distilbert/distilgpt2"
QUESTION_COUNT = 30
AUDITED_ROW_COUNT = 8
# Each fact has a question, the start of the sentence that answers it, and its possible answers.
FACTS = [
    ("What is the dog called?", "The dog is called", "Rex Bruno Oscar Milo"),
    ("What color is the car?", "The car is painted", "purple orange silver yellow"),
    ("Where does Anna live?", "Anna lives in", "Oslo Lima Cairo Dublin"),
    ("What does Ben sell?", "Ben sells", "hats cheese maps soap"),
    ("When is the meeting?", "The meeting is on", "Monday Tuesday Friday Sunday"),
    ("What does Carl play?", "Carl plays", "chess golf tennis poker"),
    ("What does Dora study?", "Dora studies", "law physics music history"),
    ("What is the password?", "The password is", "tiger apple river cloud"),
    ("What does Emma drink?", "Emma drinks", "tea milk cider juice"),
    ("What does Frank speak?", "Frank speaks", "Polish Greek Dutch Arabic"),
]
# The question is the last line, and is never removed.
FEATURES = xaudit.Prompts("sentences", fixed=r"\n.*", max_new_tokens=1)
SAMPLED_SHAP = xaudit.method("shap", exact=False, samples=3)


def build_questions(count):
    """Return prompts, their answers, and the index of the sentence that holds each answer."""
    rng = np.random.default_rng(0)
    prompts, answers, planted_indices = [], [], []
    for question_index in range(count):
        facts = [FACTS[index] for index in rng.permutation(len(FACTS))]
        choices = [rng.choice(options.split()) for _, _, options in facts]
        context = " ".join(
            f"{fact[1]} {choice}." for fact, choice in zip(facts, choices, strict=True)
        )
        index = question_index % len(facts)
        prompts.append(f"{context}\n{facts[index][0]} {facts[index][1]}")
        answers.append(f" {choices[index]}")
        planted_indices.append(index)
    return prompts, np.array(answers), np.array(planted_indices)


def favor_last_sentence(model, X, target):
    return np.tile(np.eye(len(FACTS))[-1], (len(X), 1))


def rank_sentences(model, question_count):
    """Explain the model's greedy answers, and print how often the planted sentence is first."""
    prompts, answers, planted_indices = build_questions(question_count)
    explanation = xaudit.explain(model, prompts, SAMPLED_SHAP, features=FEATURES)
    is_right = explanation.target == answers
    is_first = explanation.values.argmax(axis=1) == planted_indices
    print(explanation)
    print(f"The model answers {is_right.sum()} of {len(prompts)} questions right.")
    print(f"shap ranks the planted sentence first in {is_first[is_right].sum()} of those.")


def audit_methods(model, row_count):
    """Test which method finds the sentences that the answers depend on, without the truth."""
    prompts, _, _ = build_questions(row_count)
    methods = {"occlusion": "occlusion", "last sentence": favor_last_sentence}
    return xaudit.audit(
        model, prompts, features=FEATURES, methods=methods, checks=["fidelity"], rosenfeld=False
    )


if __name__ == "__main__":
    model = (
        AutoModelForCausalLM.from_pretrained(MODEL_NAME),
        AutoTokenizer.from_pretrained(MODEL_NAME),
    )
    rank_sentences(model, QUESTION_COUNT)
    result = audit_methods(model, AUDITED_ROW_COUNT)
    print(result)
    result.to_html("planted-answers.html")
