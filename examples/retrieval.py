"""Answer a question from passages: embed them, rerank the nearest, and give the best to a chat model.

One server has all three models. Start it first:

    vsgl serve sentence-transformers/all-MiniLM-L6-v2 cross-encoder/ms-marco-MiniLM-L6-v2 \\
        HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import json
import sys
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("question", nargs="?", default="When does the library close on Saturdays?")
parser.add_argument("--port", type=int, default=30000)
parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
options = parser.parse_args()

PASSAGES = [
    "On weekdays the library is open from 9 am to 8 pm.",
    "On Saturdays the library closes at 4 pm.",
    "The swimming pool closes at 6 pm on Saturdays.",
    "A library card lets you borrow twelve books for three weeks.",
    "The market is held in the town square every Wednesday morning.",
    "The last ferry to the island leaves at 10 pm.",
    "Glass is collected for recycling on the first Monday of each month.",
    "The museum is free for children under twelve.",
]
CANDIDATES = 4


def post(route, **body):
    url = f"http://127.0.0.1:{options.port}/v1/{route}"
    request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        with build_opener(ProxyHandler({})).open(request) as response:
            return json.load(response)
    except HTTPError as error:
        sys.exit(error.read().decode())
    except URLError:
        sys.exit(f"No server answers at {url}. Run: vsgl serve {options.embedder} {options.reranker} {options.model}")


def embed(texts):
    """With a length of 1, the product of two vectors is their cosine."""
    answer = post("embeddings", model=options.embedder, input=texts, normalize=True, truncate=True)
    return np.array([one["embedding"] for one in answer["data"]])


# The passages are embedded once, and any number of questions can be compared with them.
index = embed(PASSAGES)
cosines = index @ embed([options.question])[0]
candidates = [PASSAGES[number] for number in np.argsort(-cosines)[:CANDIDATES]]

# A reranker reads the question with each passage. It judges better, but is too slow for a whole collection.
results = post("rerank", model=options.reranker, query=options.question, documents=candidates, truncate=True)["results"]
for result in results:
    print(f"{result['relevance_score']:6.2f}  {candidates[result['index']]}")

best = candidates[results[0]["index"]]
messages = [{"role": "user", "content": f"{best}\n\nAnswer from the text above: {options.question}"}]
answer = post("chat/completions", model=options.model, messages=messages, max_tokens=40, temperature=0)
print(f"> {options.question}\n{answer['choices'][0]['message']['content']}")
