"""Runs in the reference venv: reads {name: {folder, chats}} and prints each chat's text and ids."""

import json
import sys

from transformers import AutoTokenizer


def answer(tokenizer, chat):
    arguments = chat.pop("template_args", {})
    try:
        text = tokenizer.apply_chat_template(chat.pop("messages"), tokenize=False, **chat, **arguments)
    except Exception as error:
        return {"error": str(error)}
    return {"text": text, "ids": tokenizer(text, add_special_tokens=False)["input_ids"]}


answers = {}
for name, job in json.load(sys.stdin).items():
    tokenizer = AutoTokenizer.from_pretrained(job["folder"])
    answers[name] = [answer(tokenizer, chat) for chat in job["chats"]]
json.dump(answers, sys.stdout)
