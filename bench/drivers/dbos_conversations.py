"""The size of recorded conversations in DBOS: `dbos_conversations.py FILE FOLDER`.

The smallest way to hold them: one workflow each, one step a message, no prompt and no schemas.
"""

from common import bytes_in  # isort: skip

import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

from dbos import DBOS, SetWorkflowID

source, folder = map(Path, sys.argv[1:])
conversations = {
    each["id"]: [message for message in each["messages"] if message["role"] != "system"]
    for each in map(json.loads, source.read_text().splitlines())
}


@DBOS.step()
def message(name: str, number: int) -> object:
    return conversations[name][number]


@DBOS.workflow()
def converse(name: str) -> None:
    for number in range(len(conversations[name])):
        message(name, number)


with closing(sqlite3.connect(folder / "db.sqlite")) as db:
    db.execute("PRAGMA journal_mode=WAL")
url = f"sqlite:///{folder / 'db.sqlite'}"
DBOS(
    config={"name": "bench", "system_database_url": url, "enable_otlp": False, "log_level": "ERROR"}
)
DBOS.launch()
for name, messages in conversations.items():
    with SetWorkflowID(name):
        converse(name)
    assert [step["output"] for step in DBOS.list_workflow_steps(name)] == messages
DBOS.destroy()
print(json.dumps({"bytes": bytes_in(folder)}))
