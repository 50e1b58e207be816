"""The page's Markdown, run in the browser."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

# Shows the text in pieces of `step` characters, and returns the HTML without the attributes that only style it.
RENDER = """async ([text, step]) => {
  const view = new (await import("./page/markdown.js")).MarkdownView();
  for (let end = step; end < text.length; end += step) view.show(text.slice(0, end));
  view.show(text);
  for (const caption of view.node.querySelectorAll("figcaption")) caption.remove();
  for (const node of view.node.querySelectorAll("*"))
    for (const name of ["dir", "class", "title", "target", "rel", "tabindex"]) node.removeAttribute(name);
  return view.node.innerHTML;
}"""


@pytest.fixture(scope="module")
def render(browser, server):
    page = browser.new_page()
    page.goto(server.url)
    return lambda text, step=10**9: page.evaluate(RENDER, [text, step])


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("a\r\nb\r\n\r\nc", "<p>a\nb</p><p>c</p>"),
        ("## A *b*\n---", "<h2>A <em>b</em></h2><hr>"),
        ("**a *b* c** ~~d~~", "<p><strong>a <em>b</em> c</strong> <del>d</del></p>"),
        ("***a*** __b__", "<p><em><strong>a</strong></em> <strong>b</strong></p>"),
        ("a_b_c 2*3*4 x * y * z **open", "<p>a_b_c 2*3*4 x * y * z **open</p>"),
        (r"\*a\* \(x\)", r"<p>*a* \(x\)</p>"),
        ("`*a*` `` b`c ``", "<p><code>*a*</code> <code>b`c</code></p>"),
        ("```py\n# a\n\n  <b>\n```\nz", "<figure><pre><code># a\n\n  &lt;b&gt;</code></pre></figure><p>z</p>"),
        ("````\n```\nunclosed", "<figure><pre><code>```\nunclosed</code></pre></figure>"),
        ("3. a\n   - b\n\n4. c", '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>'),
        ("- a\n  ```\n  b\n  ```", "<ul><li><p>a</p><figure><pre><code>b</code></pre></figure></li></ul>"),
        ("> a\n> > b", "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>"),
        (
            "a | b\n-|-:\n| `c\\|d` | e |",
            "<div><table><thead><tr><th>a</th><th>b</th></tr></thead>"
            "<tbody><tr><td><code>c|d</code></td><td>e</td></tr></tbody></table></div>",
        ),
        ("[*a*](https://a.test/b_(c))", '<p><a href="https://a.test/b_(c)"><em>a</em></a></p>'),
        ("(https://a.test/b_c_d).", '<p>(<a href="https://a.test/b_c_d">https://a.test/b_c_d</a>).</p>'),
        ("![a](https://a.test/b.png)", '<p><a href="https://a.test/b.png">a</a></p>'),
        ("<script>a()</script> &amp;", "<p>&lt;script&gt;a()&lt;/script&gt; &amp;amp;</p>"),
    ],
)
def test_markdown(render, text, html):
    assert render(text) == render(text, 1) == html


@pytest.mark.parametrize("address", ["javascript:a()", "JaVaScRiPt:a()", "\x01javascript:a", "data:,a", "file:a", "/a"])
def test_other_addresses_stay_text(render, address):
    assert render(f"[a]({address})") == f"<p>[a]({address})</p>"


def test_deep_nesting_loses_no_text(render):
    for opening in ("> ", "- ", "*a _a ", "[", "`a``"):
        assert "the end" in render(opening * 5000 + "the end" + "a_ a* " * 2000)


FRAGMENTS = ["\n", "\n", "\n\n", "  ", "a", "- ", "1. ", "> ", "# ", "```", "*", "`", "|", "-|-", "---", "<b>", "2"]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.sampled_from(FRAGMENTS), min_size=8, max_size=40).map("".join), st.integers(1, 4))
def test_streaming_gives_the_same_page_and_every_letter(render, text, step):
    html = render(text)
    assert render(text, step) == html
    assert "<b>" not in html
    # Only the name of a code block's language is taken out, with its caption.
    assert "```" in text or html.count("&lt;b&gt;") == text.count("<b>")
