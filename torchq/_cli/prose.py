"""Plain English to test an encoder on, since random tokens misjudge its error on real text."""

PROSE = """\
The ferry leaves the harbour at a quarter past seven, and in winter it is still dark when it rounds
the lighthouse. Most of the passengers work at the hospital on the other side. They drink coffee
from paper cups and hardly speak. "Is this seat taken?" a student asked one morning, and the woman
by the window moved her bag without looking up. By the time they landed it had begun to snow, the
buses were late, and the two of them had agreed to share a taxi. Neither remembers who paid.

To make the soup, soften two onions in butter for about ten minutes. Add 500 grams of carrots, a
litre of stock and a little ginger, and let it simmer until the carrots are tender. Blend it, taste
it, and add salt if it needs any. I tried this last week and was disappointed: it was far too sweet,
and my children refused to finish it. A squeeze of lemon made all the difference. How long will it
keep in the fridge? Three days, or up to two months if you freeze it.

The company said on Tuesday that its sales rose by 4.2% in the third quarter, although profits fell
as the price of energy climbed. It plans to close two of its factories by the end of next year,
which puts 1,300 jobs at risk. The union called the decision premature and asked the government to
step in. Under the contract, either party may end the agreement by giving ninety days' notice in
writing. Shares closed slightly lower in London and were unchanged in New York.

Plants turn light, water and carbon dioxide into sugar, and release oxygen as they do so. The rate
depends on temperature, because the enzymes involved work slowly in the cold and break down in great
heat. To measure it, the class counted the bubbles that rose from a piece of pondweed, and saved the
results in a spreadsheet. If the program reports that the file can't be opened, check that you have
permission to read it, install the latest update, and then restart your computer.
"""
