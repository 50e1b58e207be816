"""The prompts of benchmarks/speculation.py. They were written for it, by a model."""

SOURCE = '''import csv
from pathlib import Path


def read_orders(path):
    """Read the orders in a CSV file, skipping those that were cancelled."""
    orders = []
    with Path(path).open(newline="") as file:
        for row in csv.DictReader(file):
            if row["status"] != "cancelled":
                orders.append({"customer": row["customer"], "amount": float(row["amount"])})
    return orders


def totals_by_customer(orders):
    """Add up what each customer has spent."""
    totals = {}
    for order in orders:
        totals[order["customer"]] = totals.get(order["customer"], 0) + order["amount"]
    return totals


def print_report(path, limit=10):
    """Print the customers who have spent the most."""
    totals = totals_by_customer(read_orders(path))
    for customer, total in sorted(totals.items(), key=lambda item: -item[1])[:limit]:
        print(f"{customer:<30} {total:>10.2f}")
'''
SETTINGS = """server:
  host: 127.0.0.1
  port: 8080
  workers: 4
  timeout_seconds: 30
database:
  engine: postgresql
  name: inventory
  user: warehouse
  pool_size: 12
logging:
  level: warning
  file: /var/log/inventory/app.log
  rotate_after_days: 7
mail:
  sender: stock@example.com
  subject: Weekly stock report
"""
NOTE = (
    "hi all, the meeting on tuesday is moved to thursday at 3 because the projector in the big room is broken. "
    "bring your numbers for the last quarter, and tell me by tomorrow if you cant come so i can send you the slides."
)
REPORT = (
    "The town council voted on Monday to close Mill Street to cars for six months, starting in April. Shop owners "
    "fear that they will lose customers, while parents say that the walk to the school will be safer. The council "
    "will count visitors before and after the change, and decide in October whether to make it permanent."
)

VARIED = {
    "chat: advice": "I keep waking up at four in the morning. What can I do to sleep better?",
    "chat: science": "Explain why the sky is blue, and why sunsets are red.",
    "chat: story": "Write a short story about a lighthouse keeper who finds a message in a bottle.",
    "chat: sums": "A train covers 180 km in 2.5 hours. How far does it go in 4 hours? Work it out step by step.",
    "code: Python": "Write a Python function that merges two sorted lists, with a docstring and an example.",
    "code: C": "Write a C function that reverses a singly linked list, and define the node's struct.",
    "code: SQL": "Write SQL to create tables of authors and books, and a query that counts each author's books.",
    "rewrite: formal": f"Rewrite this note as a formal email:\n\n{NOTE}",
    "rewrite: summary": f"Summarize this report as three bullet points:\n\n{REPORT}",
    "rewrite: French": f"Translate this into French:\n\n{REPORT}",
    "JSON: list": "Give a JSON array of five planets, each with name, diameter_km, moons and has_rings.",
    "JSON: convert": f"Convert this YAML to JSON:\n\n{SETTINGS}",
}
EDITS = {
    "edit: rename": f"Rename read_orders to load_orders, and give the whole file.\n\n```python\n{SOURCE}```",
    "edit: type hints": f"Add type hints to each function, and give the whole file.\n\n```python\n{SOURCE}```",
    "edit: setting": f"Change the port to 9000 and the level to debug. Give the whole file.\n\n```yaml\n{SETTINGS}```",
}
