"""Made-up documents of the kinds that people ask about, written as PDFs with a text layer."""

# ruff: noqa: E501  a paragraph is one line

import textwrap

CONTRACT = [
    """# Employment Agreement
This agreement is made on 12 January 2026 between Harbour Analytics Ltd (the "Employer") and Priya Raman (the "Employee").
# 1. Position
The Employee is engaged as a Senior Data Engineer. The employment begins on 2 March 2026 and the probation ends on 1 September 2026. Your line manager will be Tomas Lindqvist.
# 2. Place of work
The normal place of work is the Bristol office. The Employee may work from home on up to two days a week.""",
    """# 3. Pay
The annual salary is £68,500, paid monthly in arrears. A signing bonus of £3,000 is paid with the first salary. The Employer contributes 6% of salary to the pension scheme. Overtime is not paid.
# 4. Hours and holidays
Normal working hours are 9:00 to 17:30, Monday to Friday. The Employee is entitled to 27 days of paid holiday each year, in addition to public holidays. No more than five days may be carried over.""",
    """# 5. Sickness
If you are unwell, tell your manager before 10 am on the first day of absence. A medical certificate is required after seven days.
# 6. Ending the employment
After probation, either party may end the employment by giving three months' written notice. During probation the notice period is one week.""",
    """# 7. Confidentiality
The Employee shall not disclose client information during or after the employment. For six months after leaving, the Employee shall not work for a direct competitor.
# 8. Law
This agreement is governed by the law of England and Wales.
Signed by Helen Okafor for the Employer.""",
]
MANUAL = [
    """# Brewmate K200 Coffee Machine
Read these instructions before use. The water tank holds 1.8 litres. The machine weighs 4.2 kg. The power consumption is 1450 W.
# Safety
Never immerse the machine in water. Children under eight must not use it.""",
    """# Making coffee
Fill the tank with cold water. Press the left button for an espresso, or the right button for a large cup. The machine switches off automatically after 20 minutes.
# Descaling
Descale the machine every three months. Empty the tank and add one sachet of descaler. Hold both buttons for five seconds. Rinse twice when the light stops blinking.""",
    """# Cleaning
The drip tray is dishwasher safe. The milk jug is not dishwasher safe.
# Troubleshooting
Error E4 means that the water tank is empty. Error E7 means that the grinder is blocked. To restore the factory settings, unplug the machine and hold the power button while you plug it in again.""",
    """# Guarantee
The machine is covered by a 2-year guarantee. Damage from limescale is not covered. Keep your receipt as proof of purchase.
# Support
The support phone number is 0800 555 0142. You can also write to help@brewmate.example.""",
]
LETTER = [
    """# Northgate Insurance
14 April 2026
Dear Mr Alvarez,
Thank you for telling us about the water damage to your kitchen on 28 March 2026. Your claim number is CL-48213. We have approved the claim and will pay $7,340 into your account within ten working days. Your deductible is $500, which we have already taken off.
Your policy renews on 1 July 2026. Last year the premium was $1,120. The new premium is $1,185 per year. Flood damage is not covered.
If you disagree with this decision, you can appeal in writing by 30 May 2026. Your claim handler is Dana Whitfield.
Yours sincerely,
Marcus Bell""",
]
STATEMENT = [
    """# Riverside Bank card statement
Account holder: Lena Fischer
Statement date: 3 May 2026
Your closing balance is $1,284.60. The minimum payment of $35.00 is due by 28 May 2026. Your credit limit is $5,000.""",
    """# Interest and fees
The interest rate on purchases is 21.9%. The interest rate on cash advances is 27.4%. If you pay late, a late charge of $29 applies. There is no annual fee.
# Lost cards
Call 1-800-555-0199 at once if your card is lost or stolen.""",
]


def write_pdf(path, pages):
    """Write pages of paragraphs, one a line. A line that starts with "# " is a heading."""
    fonts = "".join(
        f"/F{size}<</Type/Font/Subtype/Type1/BaseFont/{name}/Encoding/WinAnsiEncoding>>"
        for size, name in ((11, "Helvetica"), (15, "Helvetica-Bold"))
    )
    kids = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(pages)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"]
    for page in pages:
        drawn, top = "", 730
        for paragraph in page.splitlines():
            size = 15 if paragraph.startswith("# ") else 11
            for line in textwrap.wrap(paragraph.removeprefix("# "), 90):
                line = line.replace("(", r"\(").replace(")", r"\)")
                drawn += f"BT /F{size} {size} Tf 72 {top} Td ({line}) Tj ET\n"
                top -= 14
            top -= 12
        objects += [
            f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Resources<</Font<<{fonts}>>>>"
            f"/Contents {len(objects) + 2} 0 R>>",
            f"<</Length {len(drawn)}>>\nstream\n{drawn}\nendstream",
        ]
    body = "".join(f"{n} 0 obj\n{item}\nendobj\n" for n, item in enumerate(objects, 1))
    path.write_bytes(f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R>>\n%%EOF".encode("cp1252"))
    return path
