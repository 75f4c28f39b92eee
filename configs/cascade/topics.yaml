# The examples are model-labelled. After changing them, run make_centres.py.
billing:
  keywords: [bill, billed, charge, charged, invoice, payment, refund]
  examples:
    - You took money from my card twice.
    - Why does my plan cost more this month?
    - I want my money back.
delivery:
  keywords: [courier, delivered, delivery, parcel, shipped, shipping, tracking]
  examples:
    - My order has not arrived yet.
    - The package was left at the wrong house.
    - When will the box get here?
account:
  keywords: [login, password, profile, username]
  examples:
    - I cannot sign in.
    - How do I change the email address you have for me?
    - Please delete my account and my data.
fault:
  keywords: [bug, crash, crashed, crashes, error, freezes]
  examples:
    - The app closes as soon as I open it.
    - The page goes blank and nothing responds.
    - Since the update the program no longer works.
