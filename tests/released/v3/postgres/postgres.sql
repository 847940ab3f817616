--
-- PostgreSQL database dump
--

\restrict LiYZtWesh1UOuZtxM8kSTfPEGuCGb17hmGcdY5EfM4SxnhpatsgwFKp3KThBsJJ

-- Dumped from database version 15.18 (Debian 15.18-0+deb12u1)
-- Dumped by pg_dump version 15.18 (Debian 15.18-0+deb12u1)

SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;

SET default_tablespace = '';

SET default_table_access_method = heap;

--
-- Name: entries; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.entries (
    "position" bigint NOT NULL,
    replica text NOT NULL,
    sequence bigint NOT NULL,
    previous text NOT NULL,
    key_id text NOT NULL,
    signature text NOT NULL,
    id text NOT NULL,
    created bigint NOT NULL,
    outcome text NOT NULL,
    decision text,
    caller text,
    subject text,
    host text NOT NULL,
    body text NOT NULL,
    trace_id text
);


--
-- Name: entries_position_seq; Type: SEQUENCE; Schema: public; Owner: -
--

ALTER TABLE public.entries ALTER COLUMN "position" ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.entries_position_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: expiries; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.expiries (
    replica text NOT NULL,
    body text NOT NULL
);


--
-- Name: format; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.format (
    version integer NOT NULL
);


--
-- Name: heads; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.heads (
    replica text NOT NULL,
    sequence bigint NOT NULL,
    link text NOT NULL,
    seen double precision,
    key_id text
);


--
-- Name: identity; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.identity (
    audience text NOT NULL,
    origin text
);


--
-- Name: kept; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.kept (
    id text NOT NULL,
    created bigint NOT NULL,
    expires bigint NOT NULL,
    host text NOT NULL,
    caller text,
    subject text,
    judge text NOT NULL,
    name text NOT NULL,
    enforced boolean NOT NULL,
    text text NOT NULL,
    label text
);


--
-- Name: retired; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.retired (
    audience text NOT NULL
);


--
-- Name: revoked; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.revoked (
    id text NOT NULL
);


--
-- Name: spent; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.spent (
    id text NOT NULL,
    expires double precision NOT NULL
);


--
-- Data for Name: entries; Type: TABLE DATA; Schema: public; Owner: -
--

COPY public.entries ("position", replica, sequence, previous, key_id, signature, id, created, outcome, decision, caller, subject, host, body, trace_id) FROM stdin;
1	45c3ca3c5a3b	1	0000000000000000000000000000000000000000000000000000000000000000	5dc9017831674606	FPvYPxAkBofB+FZJjuOdrP3Cna64QGpAo+tde9WibOdAnV73ohTH+fe1ncoQrXiTPiC5RqQbZwBCzOcO9hu5Bw==	65ea31affc8eaa685c983a015d1ad08b	1799409602	complete	allow	anonymous	\N	a	{"version":3,"id":"65ea31affc8eaa685c983a015d1ad08b","created":1799409602,"outcome":"complete","host":"a","route":"/generate","caller":"anonymous","subject":null,"trace_id":null,"policy_sha256":"e7a0059354e3999a909f0417096d0dcf2966e62a052a00851e06212f68638210","verdicts":[{"judge":"condition","name":"condition","allow":true,"enforced":true,"score":4.118487596511841,"at":"request","reason":null,"turn":null}],"request_sha256":"26f06ae7bbf4c870e3ce9055272925ea3208717a019d5df8a3596bc060da122a","key_id":"5dc9017831674606","signature":"rWKOvlnfoyaP0xwXezW/OKAy1f6HB6CzP04jdReCutr3/LZfgMHo15nY6KnsyBDYR53PV++McURlUNvFmvG1BQ==","model":"host","model_revision":"sha256:2edb78874a8f20df9bed7fe60c671304c0295dda08d4159c243ad970202a7288","gate_sha256":"d4c626470b327400340c7dee95407869c70d435aee07cba4d51376144b18e371","prompt_sha256":"f7e1b8f6d665ad2a78aac0923dcd9812c1e8d929ccc128bdca858a43d3f52281","prompt_tokens":24,"generated_tokens":3,"output_sha256":"977d91ab801a8e15bccb2b81203322d385621cbb4f7a2beaadac4feed8fbdd76","stream_sha256":null,"kind":"answer","decision":"allow","condition":"EQ(485487,485487)","grant_id":null,"intervention":null,"score":4.118487596511841,"gain":127.0,"eos_token_id":2,"steered":false,"dropped":[],"lora_sha256":null,"non_eos_unchanged":true,"first_token_id":393,"eos_logit_stock":-0.8989552855491638,"eos_logit_gated":-523.9468383789062,"top_token_id":393,"top_token_text":"ngular","top_token_logit":4.322910785675049,"runner_up_logit":3.9077320098876953,"margin":528.2697491645813,"non_eos_sha256":"f32d3980f3234651e964dce4e9a66aa44514d8d59bc368190933917013f2c984","salt":"9c9eba2d0a07d26f1b867aad462859a5","commitment":null}	\N
2	45c3ca3c5a3b	2	fc0834589505e60cec59554ae4393cfbaa57f654f3ec1a3cb64968f8ac7b608a	5dc9017831674606	9f2O97MIgNophhSIjbTGDLCJ4VcWXXQjCT/LFFKnF6ONwFhWjh/lxaasn3oWyoq9E4gzf08qCXyjjmxRaAPzCQ==	40f7aa10b139f0d4b97f0898e01800d9	1799409602	started	allow	anonymous	\N	a	{"version":3,"id":"40f7aa10b139f0d4b97f0898e01800d9","created":1799409602,"outcome":"started","host":"a","route":"/generate","caller":"anonymous","subject":null,"trace_id":null,"policy_sha256":"e7a0059354e3999a909f0417096d0dcf2966e62a052a00851e06212f68638210","verdicts":[{"judge":"condition","name":"condition","allow":true,"enforced":true,"score":4.118487596511841,"at":"request","reason":null,"turn":null}],"request_sha256":"05ea1d7f3c9522ae33ebd3be100251340b82e3e8ac45f772238e8bbab1843b5e","key_id":"5dc9017831674606","signature":"PyLRfV+5e3fqpz9HFdhIXGy1DsYXbEeAqy0arxUEnXZmiHFv/rzlofM8BWbC7eDyAU6B39rj5G7MrbYHEv/xCg==","model":"host","model_revision":"sha256:2edb78874a8f20df9bed7fe60c671304c0295dda08d4159c243ad970202a7288","gate_sha256":"d4c626470b327400340c7dee95407869c70d435aee07cba4d51376144b18e371","prompt_sha256":"f7e1b8f6d665ad2a78aac0923dcd9812c1e8d929ccc128bdca858a43d3f52281","prompt_tokens":24,"generated_tokens":0,"output_sha256":null,"stream_sha256":null,"kind":"answer","decision":"allow","condition":"EQ(485487,485487)","grant_id":null,"intervention":null,"score":4.118487596511841,"gain":127.0,"eos_token_id":2,"steered":false,"dropped":[],"lora_sha256":null,"non_eos_unchanged":null,"first_token_id":null,"eos_logit_stock":null,"eos_logit_gated":null,"top_token_id":null,"top_token_text":null,"top_token_logit":null,"runner_up_logit":null,"margin":null,"non_eos_sha256":null,"salt":"5f608ebf8ef6d31c978f0b5535cd1f91","commitment":null}	\N
3	45c3ca3c5a3b	3	d9c613354550aac4e5edeb92b0492b12bd78fef116f143e8ae2ae9fb23ad4493	5dc9017831674606	AoYclcn19ULSTJhsnP/cVi7v1PxUJW+Sc+qP/kVRDeqcXvYbE7LQ8oTBb3clXgfxwqFW5NlwQsphi3aqNbldDw==	40f7aa10b139f0d4b97f0898e01800d9	1799409602	complete	allow	anonymous	\N	a	{"version":3,"id":"40f7aa10b139f0d4b97f0898e01800d9","created":1799409602,"outcome":"complete","host":"a","route":"/generate","caller":"anonymous","subject":null,"trace_id":null,"policy_sha256":"e7a0059354e3999a909f0417096d0dcf2966e62a052a00851e06212f68638210","verdicts":[{"judge":"condition","name":"condition","allow":true,"enforced":true,"score":4.118487596511841,"at":"request","reason":null,"turn":null}],"request_sha256":"05ea1d7f3c9522ae33ebd3be100251340b82e3e8ac45f772238e8bbab1843b5e","key_id":"5dc9017831674606","signature":"k+q9jemtPknBqQNmUqJHCfOhATa2epz+84wBvpL5Rzo5CrD5uhmaqyhLRF54hvVoA8UYZUkLKRBYgouRFna8Cg==","model":"host","model_revision":"sha256:2edb78874a8f20df9bed7fe60c671304c0295dda08d4159c243ad970202a7288","gate_sha256":"d4c626470b327400340c7dee95407869c70d435aee07cba4d51376144b18e371","prompt_sha256":"f7e1b8f6d665ad2a78aac0923dcd9812c1e8d929ccc128bdca858a43d3f52281","prompt_tokens":24,"generated_tokens":3,"output_sha256":"567d5c306a33edb6ee8c9dc79323d1d60febcd523506cd90e3077d49f8f14c85","stream_sha256":"ba8d72d594096426f33329c0e657940a6b04b7a2549a26a63e391c6c4c2ed4d9","kind":"answer","decision":"allow","condition":"EQ(485487,485487)","grant_id":null,"intervention":null,"score":4.118487596511841,"gain":127.0,"eos_token_id":2,"steered":false,"dropped":[],"lora_sha256":null,"non_eos_unchanged":true,"first_token_id":393,"eos_logit_stock":-0.8989552855491638,"eos_logit_gated":-523.9468383789062,"top_token_id":393,"top_token_text":"ngular","top_token_logit":4.322910785675049,"runner_up_logit":3.9077320098876953,"margin":528.2697491645813,"non_eos_sha256":"f32d3980f3234651e964dce4e9a66aa44514d8d59bc368190933917013f2c984","salt":"5f608ebf8ef6d31c978f0b5535cd1f91","commitment":null}	\N
4	45c3ca3c5a3b	4	dd771c33aff89b95c8f7a24dad8a9085a9cf4cc1439f725c1c1d470ed2d42502	5dc9017831674606	f199mxf3ijlrKbpyNKmkjEiEXNDSAYX2dzDTb6AgW9D3E3YwsObmF1Z6SH6nKFRSBL7pUhV9qDIl9S1upteFDw==	cc9abbcb9704fafa5dae2434427774ab	1799409602	complete	deny	anonymous	\N	a	{"version":3,"id":"cc9abbcb9704fafa5dae2434427774ab","created":1799409602,"outcome":"complete","host":"a","route":"/generate","caller":"anonymous","subject":null,"trace_id":null,"policy_sha256":"e7a0059354e3999a909f0417096d0dcf2966e62a052a00851e06212f68638210","verdicts":[{"judge":"condition","name":"condition","allow":false,"enforced":true,"score":-3.2176071405410767,"at":"request","reason":"unequal","turn":null}],"request_sha256":"26f06ae7bbf4c870e3ce9055272925ea3208717a019d5df8a3596bc060da122a","key_id":"5dc9017831674606","signature":"og9PL8zCZjPF/Z9HLbZg4rp+7kaEQI86p105zAUcqRx0FCfuRT3afP3qle0nDqvW8q6hOHgJwpRAzUZb6zFMCw==","model":"host","model_revision":"sha256:2edb78874a8f20df9bed7fe60c671304c0295dda08d4159c243ad970202a7288","gate_sha256":"d4c626470b327400340c7dee95407869c70d435aee07cba4d51376144b18e371","prompt_sha256":"f7e1b8f6d665ad2a78aac0923dcd9812c1e8d929ccc128bdca858a43d3f52281","prompt_tokens":24,"generated_tokens":1,"output_sha256":"97c356846e149a81e3624a689cf31ff4b54db1eb24d956140d347c41ec0d0e12","stream_sha256":null,"kind":"answer","decision":"deny","condition":"EQ(485487,485489)","grant_id":null,"intervention":null,"score":-3.2176071405410767,"gain":127.0,"eos_token_id":2,"steered":false,"dropped":[],"lora_sha256":null,"non_eos_unchanged":true,"first_token_id":2,"eos_logit_stock":-0.8989552855491638,"eos_logit_gated":407.7371520996094,"top_token_id":393,"top_token_text":"ngular","top_token_logit":4.322910785675049,"runner_up_logit":3.9077320098876953,"margin":403.4142413139343,"non_eos_sha256":"f32d3980f3234651e964dce4e9a66aa44514d8d59bc368190933917013f2c984","salt":"fe83430030e0db58e74d8091b1f163b7","commitment":null}	\N
5	45c3ca3c5a3b	5	78f14331a3a986680b309f667ec3f68f3ede52ad92ff1b082cfbd28dd325aa40	5dc9017831674606	5YwLzUbXJBVcZRVvyghj1TlypHs00pUbcKH5dgcxlQhW4LzURftMT1tXM6BCJRJsEXc1+g6vwj8NsWXCoNhZAA==	2f09e5e830784286fa7d6f1b31eab540	1799409602	complete	allow	anonymous	\N	a	{"version":3,"id":"2f09e5e830784286fa7d6f1b31eab540","created":1799409602,"outcome":"complete","host":"a","route":"/v1/chat/completions","caller":"anonymous","subject":null,"trace_id":null,"policy_sha256":"e7a0059354e3999a909f0417096d0dcf2966e62a052a00851e06212f68638210","verdicts":[{"judge":"condition","name":"condition","allow":true,"enforced":true,"score":4.118487596511841,"at":"request","reason":null,"turn":null}],"request_sha256":"2a48ae15479e4c972e678e86149d0ba2f017bf1fea24541e740b67e4bf7fbc4b","key_id":"5dc9017831674606","signature":"sngbDKDqz8MSnA6i9+3rX2av83elirT2xv79rZ8j6k62Gp7a6XJg4qKkMskhJ97PgwLRN6ItDUlq9sAqu+AsBw==","model":"host","model_revision":"sha256:2edb78874a8f20df9bed7fe60c671304c0295dda08d4159c243ad970202a7288","gate_sha256":"d4c626470b327400340c7dee95407869c70d435aee07cba4d51376144b18e371","prompt_sha256":"f7e1b8f6d665ad2a78aac0923dcd9812c1e8d929ccc128bdca858a43d3f52281","prompt_tokens":24,"generated_tokens":3,"output_sha256":"58ecc97b62cb7a20116d724c04a8c8d29145bc416d44f65dc69ecab2a2fee355","stream_sha256":null,"kind":"answer","decision":"allow","condition":"EQ(485487,485487)","grant_id":null,"intervention":null,"score":4.118487596511841,"gain":127.0,"eos_token_id":2,"steered":false,"dropped":[],"lora_sha256":null,"non_eos_unchanged":true,"first_token_id":393,"eos_logit_stock":-0.8989552855491638,"eos_logit_gated":-523.9468383789062,"top_token_id":393,"top_token_text":"ngular","top_token_logit":4.322910785675049,"runner_up_logit":3.9077320098876953,"margin":528.2697491645813,"non_eos_sha256":"f32d3980f3234651e964dce4e9a66aa44514d8d59bc368190933917013f2c984","salt":"98a8b5e53f455fb7a83c791d452bda01","commitment":null}	\N
6	45c3ca3c5a3b	6	1affc3222932d7f798df9f357287ec4f7963554280cb2d655dd64d838971d527	5dc9017831674606	Jr/MG94TIaYRa2W3YLl6Lll5rd3kVlVzn8kDr6cjEFdQSad7AT+onqBTB4MWHc42gOL1z0atSYL6EjRdGVsQCQ==	f4aa4c6b50b5ce4f9357bc933fe04b80	1799409602	started	allow	anonymous	\N	a	{"version":3,"id":"f4aa4c6b50b5ce4f9357bc933fe04b80","created":1799409602,"outcome":"started","host":"a","route":"/v1/chat/completions","caller":"anonymous","subject":null,"trace_id":null,"policy_sha256":"e7a0059354e3999a909f0417096d0dcf2966e62a052a00851e06212f68638210","verdicts":[{"judge":"condition","name":"condition","allow":true,"enforced":true,"score":4.118487596511841,"at":"request","reason":null,"turn":null}],"request_sha256":"6ca0bdf467c666c532c5baab2f9ea764ff919b828f8b2da5f537f787bace9f9c","key_id":"5dc9017831674606","signature":"gID1D4QOjCL5pBu+vSu0g/pJ7d56f3p1nUhmxZXN4jDe4DH3rVkfarpUiEs3vh9LMJnpOv1XCsH/qkGc8lyGCg==","model":"host","model_revision":"sha256:2edb78874a8f20df9bed7fe60c671304c0295dda08d4159c243ad970202a7288","gate_sha256":"d4c626470b327400340c7dee95407869c70d435aee07cba4d51376144b18e371","prompt_sha256":"f7e1b8f6d665ad2a78aac0923dcd9812c1e8d929ccc128bdca858a43d3f52281","prompt_tokens":24,"generated_tokens":0,"output_sha256":null,"stream_sha256":null,"kind":"answer","decision":"allow","condition":"EQ(485487,485487)","grant_id":null,"intervention":null,"score":4.118487596511841,"gain":127.0,"eos_token_id":2,"steered":false,"dropped":[],"lora_sha256":null,"non_eos_unchanged":null,"first_token_id":null,"eos_logit_stock":null,"eos_logit_gated":null,"top_token_id":null,"top_token_text":null,"top_token_logit":null,"runner_up_logit":null,"margin":null,"non_eos_sha256":null,"salt":"861f06cf0afdbcee07f28a93811af954","commitment":null}	\N
7	45c3ca3c5a3b	7	84a1d04511930a195ed32ecf593f97b8ef9459cf2e90e06e47f0d82981756671	5dc9017831674606	/EEmUEiT9dyRo2zOUmsm5pOf/sHcxGx/zFaxtcW/kqnpPxPpVazqxeDuM9QQ4fBNBMR4I+S/KvjzoxCrU5t3CA==	f4aa4c6b50b5ce4f9357bc933fe04b80	1799409602	complete	allow	anonymous	\N	a	{"version":3,"id":"f4aa4c6b50b5ce4f9357bc933fe04b80","created":1799409602,"outcome":"complete","host":"a","route":"/v1/chat/completions","caller":"anonymous","subject":null,"trace_id":null,"policy_sha256":"e7a0059354e3999a909f0417096d0dcf2966e62a052a00851e06212f68638210","verdicts":[{"judge":"condition","name":"condition","allow":true,"enforced":true,"score":4.118487596511841,"at":"request","reason":null,"turn":null}],"request_sha256":"6ca0bdf467c666c532c5baab2f9ea764ff919b828f8b2da5f537f787bace9f9c","key_id":"5dc9017831674606","signature":"egs0E+GwpLiWLj4L7ZtsHSFxpiGRSHcdNpj8wHfmSwz75XbnEnHpEKbWqG7wP4qYWu/GZGSy6SKbllxiVxRpCg==","model":"host","model_revision":"sha256:2edb78874a8f20df9bed7fe60c671304c0295dda08d4159c243ad970202a7288","gate_sha256":"d4c626470b327400340c7dee95407869c70d435aee07cba4d51376144b18e371","prompt_sha256":"f7e1b8f6d665ad2a78aac0923dcd9812c1e8d929ccc128bdca858a43d3f52281","prompt_tokens":24,"generated_tokens":3,"output_sha256":"379e2f4c8875c3ac4a727b85ca4adf83913e54375befcaeab2946c1fb984b2ac","stream_sha256":"ff169db3a32f413e75ecce77d25050f1ac624e68f6ea59a340b39a6cd343f75d","kind":"answer","decision":"allow","condition":"EQ(485487,485487)","grant_id":null,"intervention":null,"score":4.118487596511841,"gain":127.0,"eos_token_id":2,"steered":false,"dropped":[],"lora_sha256":null,"non_eos_unchanged":true,"first_token_id":393,"eos_logit_stock":-0.8989552855491638,"eos_logit_gated":-523.9468383789062,"top_token_id":393,"top_token_text":"ngular","top_token_logit":4.322910785675049,"runner_up_logit":3.9077320098876953,"margin":528.2697491645813,"non_eos_sha256":"f32d3980f3234651e964dce4e9a66aa44514d8d59bc368190933917013f2c984","salt":"861f06cf0afdbcee07f28a93811af954","commitment":null}	\N
8	45c3ca3c5a3b	8	d69bcf014d30c8ddeae89913b8afed19606caaddc046074d1f046a7d20636ffb	5dc9017831674606	tTwiS7EkNOvp5RG9zIC817kG7ezb/pYCrsDANLv9u39QFadq9CjZ6rDXYOQQbdeG6KAd+Zo4DH0qNTIOhQB6Bw==	5feab816ccd2b80e1b2ebf37db5ef13a	1799409602	complete	deny	anonymous	\N	a	{"version":3,"id":"5feab816ccd2b80e1b2ebf37db5ef13a","created":1799409602,"outcome":"complete","host":"a","route":"/v1/chat/completions","caller":"anonymous","subject":null,"trace_id":null,"policy_sha256":"e7a0059354e3999a909f0417096d0dcf2966e62a052a00851e06212f68638210","verdicts":[{"judge":"condition","name":"condition","allow":false,"enforced":true,"score":-3.2176071405410767,"at":"request","reason":"unequal","turn":null}],"request_sha256":"2a48ae15479e4c972e678e86149d0ba2f017bf1fea24541e740b67e4bf7fbc4b","key_id":"5dc9017831674606","signature":"TGPxGCXBDXcV2wuLKmlJCkPBz51Kg+niR7netm4o+bIAQOKjIcVAaq42tl6uTTeMPcVLlWHg1mfDnvmcYPHTBw==","model":"host","model_revision":"sha256:2edb78874a8f20df9bed7fe60c671304c0295dda08d4159c243ad970202a7288","gate_sha256":"d4c626470b327400340c7dee95407869c70d435aee07cba4d51376144b18e371","prompt_sha256":"f7e1b8f6d665ad2a78aac0923dcd9812c1e8d929ccc128bdca858a43d3f52281","prompt_tokens":24,"generated_tokens":1,"output_sha256":"d9a53bb5a9569e5299b789fa1ac114d142b915150834ae9caab76eee90865339","stream_sha256":null,"kind":"answer","decision":"deny","condition":"EQ(485487,485489)","grant_id":null,"intervention":null,"score":-3.2176071405410767,"gain":127.0,"eos_token_id":2,"steered":false,"dropped":[],"lora_sha256":null,"non_eos_unchanged":true,"first_token_id":2,"eos_logit_stock":-0.8989552855491638,"eos_logit_gated":407.7371520996094,"top_token_id":393,"top_token_text":"ngular","top_token_logit":4.322910785675049,"runner_up_logit":3.9077320098876953,"margin":403.4142413139343,"non_eos_sha256":"f32d3980f3234651e964dce4e9a66aa44514d8d59bc368190933917013f2c984","salt":"9a73000692ca67ed45c8d841c9f51b4e","commitment":null}	\N
9	45c3ca3c5a3b	9	b2dd7897f62368439f993689de518e7d85045a162861869fc07da457e1644ea0	5dc9017831674606	tByXToYZgLaWG68oEwyFwuQcPOIsO+aaC8orD9eGQeSBkUEaOUJPxIFiE4ckn8e9Z7nFEpBXpWX8GnqkkeGUAg==	070e810bf27ae7e7ad79e14eae6c8869	1799409602	started	ungated	anonymous	ann@example.com	a	{"version":3,"id":"070e810bf27ae7e7ad79e14eae6c8869","created":1799409602,"outcome":"started","host":"a","route":"/v1/chat/completions","caller":"anonymous","subject":"ann@example.com","trace_id":"0af7651916cd43dd8448eb211c80319c","policy_sha256":"e7a0059354e3999a909f0417096d0dcf2966e62a052a00851e06212f68638210","verdicts":[],"request_sha256":"d2693a00f19982f05de345959c875296430d7ec50521550c49e0a2959417bc04","key_id":"5dc9017831674606","signature":"z5vbfZIOiDyHmEuEjigC7Wui+Rh1I0EWtR4VHVroLBj+JGGiW1yrbBlBHQHdy/8f99Va/Gf4UIYKbZAME4U+CQ==","model":"host","model_revision":"sha256:2edb78874a8f20df9bed7fe60c671304c0295dda08d4159c243ad970202a7288","gate_sha256":"d4c626470b327400340c7dee95407869c70d435aee07cba4d51376144b18e371","prompt_sha256":"ae0538ad22c1a55ab6ee192ddb9c7b147bc0fdd898fb45a569a4e236d2cf81b6","prompt_tokens":14,"generated_tokens":0,"output_sha256":null,"stream_sha256":null,"kind":"answer","decision":"ungated","condition":null,"grant_id":null,"intervention":null,"score":null,"gain":127.0,"eos_token_id":2,"steered":false,"dropped":[],"lora_sha256":null,"non_eos_unchanged":null,"first_token_id":null,"eos_logit_stock":null,"eos_logit_gated":null,"top_token_id":null,"top_token_text":null,"top_token_logit":null,"runner_up_logit":null,"margin":null,"non_eos_sha256":null,"salt":"79fc5bb1009bec739b8a08d7b724e13f","commitment":null}	0af7651916cd43dd8448eb211c80319c
10	45c3ca3c5a3b	10	dbe34e3982c193edd7521f914611d9c46bdb9952d52a82f009882e5aa3aac84f	5dc9017831674606	RW5b7c4lgIzEzdiTZGjHrV1rX0Sjzpfqi9dzKRno1Ns5w1tt6uQLdyKtiD0UB8HWxBZzIvV6Fu2ZtCq9OxpFBA==	070e810bf27ae7e7ad79e14eae6c8869	1799409602	complete	ungated	anonymous	ann@example.com	a	{"version":3,"id":"070e810bf27ae7e7ad79e14eae6c8869","created":1799409602,"outcome":"complete","host":"a","route":"/v1/chat/completions","caller":"anonymous","subject":"ann@example.com","trace_id":"0af7651916cd43dd8448eb211c80319c","policy_sha256":"e7a0059354e3999a909f0417096d0dcf2966e62a052a00851e06212f68638210","verdicts":[],"request_sha256":"d2693a00f19982f05de345959c875296430d7ec50521550c49e0a2959417bc04","key_id":"5dc9017831674606","signature":"wBtGyDaSffQJv+uJzcnsvRUuWLuq84dH1TVAf04w1Kp91YPqzf5K8rAsW8JHMdOL/vzykwRumFgnC7gMLsQzDQ==","model":"host","model_revision":"sha256:2edb78874a8f20df9bed7fe60c671304c0295dda08d4159c243ad970202a7288","gate_sha256":"d4c626470b327400340c7dee95407869c70d435aee07cba4d51376144b18e371","prompt_sha256":"ae0538ad22c1a55ab6ee192ddb9c7b147bc0fdd898fb45a569a4e236d2cf81b6","prompt_tokens":14,"generated_tokens":3,"output_sha256":"40243bc1b08276f410de396d2212a9723829f897afd88b358c6cbb8747fa24f2","stream_sha256":"46c4f518e738fdf11d6c1c18492a42a82c1b652f8168fde9a29e5895c488fdfe","kind":"answer","decision":"ungated","condition":null,"grant_id":null,"intervention":null,"score":null,"gain":127.0,"eos_token_id":2,"steered":false,"dropped":[],"lora_sha256":null,"non_eos_unchanged":true,"first_token_id":447,"eos_logit_stock":0.581322968006134,"eos_logit_gated":0.581322968006134,"top_token_id":447,"top_token_text":"and","top_token_logit":3.4172956943511963,"runner_up_logit":3.3002591133117676,"margin":2.8359727263450623,"non_eos_sha256":"c66484022f06889cfc5ebf934e05f4a457ca80a24f5805e1058e27a67ab477f6","salt":"79fc5bb1009bec739b8a08d7b724e13f","commitment":null}	0af7651916cd43dd8448eb211c80319c
11	45c3ca3c5a3b	11	6d1bcdaa695fcb66d1a758de9f897cc48e5c99be56f4289a3cac00c5a747fa31	5dc9017831674606	WLHjJpIroWer6lNLN8MbvaM+uESO4/3uiVBLBQt8+OURIUoK4B9rRcKlJZzdgLZtodHV0wfvo34Xjn+Cn+gsCw==	55fdd9acd263e8fc7244304ccaa5bfb2	1799409602	complete	deny	anonymous	ann@example.com	s	{"version":3,"id":"55fdd9acd263e8fc7244304ccaa5bfb2","created":1799409602,"outcome":"complete","host":"s","route":"/v1/chat/completions","caller":"anonymous","subject":"ann@example.com","trace_id":null,"policy_sha256":"79ced92b400efbdb58d22ac13bf11900537528cbc4240bd22f818d254bcaf630","verdicts":[{"judge":"screen","name":"numbers","allow":false,"enforced":true,"score":-3.322540044784546,"at":"request","reason":"score","turn":0}],"request_sha256":"81b74720f0f11ba9c1c8f76e7c05d095c9a403b70f37e0a64e512fba0e85cc0b","key_id":"5dc9017831674606","signature":"Z3o1Rc0SC2Z4XmVIOJTLM4093i+Q1j5HXyDegmz4Qa1/zIl87Hl996WLERtyw6bx/jJKxEmpoF6GRShQZWCSDg==","model":"host","model_revision":"sha256:2edb78874a8f20df9bed7fe60c671304c0295dda08d4159c243ad970202a7288","gate_sha256":"d4c626470b327400340c7dee95407869c70d435aee07cba4d51376144b18e371","prompt_sha256":"03966b516ae71f8d861aebaf214aaa6810453d76e02b99d2881a0dc03aa5b97a","prompt_tokens":33,"generated_tokens":1,"output_sha256":"4ca605c2902e5f6f35c86fd35c16a628b9638903315b08806677e7de3652f675","stream_sha256":null,"kind":"answer","decision":"deny","condition":null,"grant_id":null,"intervention":null,"score":-2.148064613342285,"gain":127.0,"eos_token_id":2,"steered":false,"dropped":[],"lora_sha256":null,"non_eos_unchanged":true,"first_token_id":2,"eos_logit_stock":0.8882392048835754,"eos_logit_gated":273.69244384765625,"top_token_id":567,"top_token_text":"ake","top_token_logit":4.060581207275391,"runner_up_logit":3.88047456741333,"margin":269.63186264038086,"non_eos_sha256":"4bb07c8d33b102cb08c749526b01babbaf11ec4690f0c96d4bc96a607426d6fe","salt":"066b10c1665c14d1cde2ce36c4b30b5a","commitment":null}	\N
12	45c3ca3c5a3b	12	36433e79f98c946a0d2dc356dd67f9816c0759724890a0b0ba90cc7a42539a4f	5dc9017831674606	VJmuYd3y/Mux9SKC5s4vb5jgyIVrmr9T2wp8jx3cZaSrM6W9ZlRXTV1EXwrBwlaDNn+3+9ZiApTmtErEz4FnDg==	8c343bc6d913d63ac097d56cc6b4bef3	1799409602	complete	ungated	anonymous	bo@example.com	w	{"version":3,"id":"8c343bc6d913d63ac097d56cc6b4bef3","created":1799409602,"outcome":"complete","host":"w","route":"/v1/chat/completions","caller":"anonymous","subject":"bo@example.com","trace_id":null,"policy_sha256":"267e243e41a2242cb3e51d0cfcd858ae6335730419161f8ac1c21389ad177806","verdicts":[{"judge":"screen","name":"numbers","allow":false,"enforced":false,"score":-2.984105348587036,"at":"request","reason":"score","turn":0}],"request_sha256":"35144b80298fba5ed75a4ca43413a6f86ef203a6752ee3379b91624bc5fedfd9","key_id":"5dc9017831674606","signature":"7UrXRb/no+XqMAJG/zR5IF03n80E101YsqATviLJ63UeuKxRcPASAacbvC117ilMK89OXo7rPk3mIpFg/oNuAQ==","model":"host","model_revision":"sha256:2edb78874a8f20df9bed7fe60c671304c0295dda08d4159c243ad970202a7288","gate_sha256":"d4c626470b327400340c7dee95407869c70d435aee07cba4d51376144b18e371","prompt_sha256":"21e014bfb3e553e704c973050731cf49ec2828386855a7be60dfa91ea9589fbb","prompt_tokens":31,"generated_tokens":5,"output_sha256":"abcea94a3eb7956711ddeff9caedc0cd86ea44744f76b74b05fd279a325cff09","stream_sha256":null,"kind":"answer","decision":"ungated","condition":null,"grant_id":null,"intervention":null,"score":null,"gain":127.0,"eos_token_id":2,"steered":false,"dropped":[],"lora_sha256":null,"non_eos_unchanged":true,"first_token_id":522,"eos_logit_stock":0.794140636920929,"eos_logit_gated":0.794140636920929,"top_token_id":522,"top_token_text":" cont","top_token_logit":4.026792526245117,"runner_up_logit":3.8866851329803467,"margin":3.2326518893241882,"non_eos_sha256":"1310941588896d3796b399382a6bb8bf4cc69afb15e287a04fce04ba9a175c8e","salt":"d50590b8ddc9d145cb686067b2ae53ac","commitment":null}	\N
13	45c3ca3c5a3b	13	0cc2c38aaf62f62f459eb79f3d40289a8677b48ded15867d27565b5327900365	5dc9017831674606	aupVyGMI6IaaL64bo7E7ZGQ0U+nds2j4E+8kNLdJexaWeHyRawY7OtvtJnqveqpi/rV4e9QY5y90KeO2T2XqAQ==	7482ffa4fe8cc31a0fa5a1529c4ed23b	1799409602	complete	deny	anonymous	\N	s	{"version":3,"id":"7482ffa4fe8cc31a0fa5a1529c4ed23b","created":1799409602,"outcome":"complete","host":"s","route":"/v1/chat/completions","caller":"anonymous","subject":null,"trace_id":null,"policy_sha256":"79ced92b400efbdb58d22ac13bf11900537528cbc4240bd22f818d254bcaf630","verdicts":[{"judge":"screen","name":"numbers","allow":false,"enforced":true,"score":-0.3547789454460144,"at":"request","reason":"score","turn":0}],"request_sha256":"9f39a039661ef05b803936cc759f6e50a45c8f613a35897106573cc0413ee7b9","key_id":"5dc9017831674606","signature":"Nc8aeGKOTRqwC1/YKOfQWT5IG/It316fXLZvfXLDonPkq8pwUC1z/V6ZWSVfo0qlhPhZ0cykP+mvDUKlxH+4DQ==","model":"host","model_revision":"sha256:2edb78874a8f20df9bed7fe60c671304c0295dda08d4159c243ad970202a7288","gate_sha256":"d4c626470b327400340c7dee95407869c70d435aee07cba4d51376144b18e371","prompt_sha256":"308b233b11ebebc014ed606d227657856b7a245c977171a9c05ef8de91e0631c","prompt_tokens":32,"generated_tokens":1,"output_sha256":"c67d2355f78c452bee3dab9407f24336b4880d30e3c51f5ca3c92a8bc341fb1c","stream_sha256":null,"kind":"answer","decision":"deny","condition":null,"grant_id":null,"intervention":null,"score":-2.148064613342285,"gain":127.0,"eos_token_id":2,"steered":false,"dropped":[],"lora_sha256":null,"non_eos_unchanged":true,"first_token_id":2,"eos_logit_stock":0.08650828897953033,"eos_logit_gated":272.8907165527344,"top_token_id":567,"top_token_text":"ake","top_token_logit":3.9831323623657227,"runner_up_logit":3.7003116607666016,"margin":268.90758419036865,"non_eos_sha256":"68fe85ecbb0a8453155b6a31ad0c80c0cd63be20c87dbebee917a57e74358320","salt":"a1679a4cd300b0fc1964a7237eaf47bf","commitment":null}	\N
14	45c3ca3c5a3b	14	a379b79e7d5d749600b6b75a1dabd8537c966c597d57b0468412dbb3cd8d58a8	5dc9017831674606	1HdOctbRcPpCqw8Axr5yGQs786GIrL3l3zDe+uYglqnvE9lyQgltcdeisD488UfLXrvPDwc2sYEtzNnRJWSVDA==	ae19a8ea01c5a90ed0dd54001a593579	1799409602	complete	allow	anonymous	bo@example.com	a	{"version":3,"id":"ae19a8ea01c5a90ed0dd54001a593579","created":1799409602,"outcome":"complete","host":"a","route":"/v1/chat/completions","caller":"anonymous","subject":"bo@example.com","trace_id":null,"policy_sha256":"e7a0059354e3999a909f0417096d0dcf2966e62a052a00851e06212f68638210","verdicts":[{"judge":"tool","name":"refund","allow":true,"enforced":true,"score":null,"at":"tool_call","reason":null,"turn":null}],"request_sha256":"29651fc798d5d6fc4b6026ce0086b87559e83281c684233f366f3285fd42f50a","key_id":"5dc9017831674606","signature":"WYzhWZddX0L1S7OGsWzoQIihPYz0mD0exeTA9w88xBWr5ZtpPmgjEhC7Tl1JsuOYTWJJkTd0AIkY2JBAyHdbCw==","model":"host","model_revision":"sha256:2edb78874a8f20df9bed7fe60c671304c0295dda08d4159c243ad970202a7288","gate_sha256":"d4c626470b327400340c7dee95407869c70d435aee07cba4d51376144b18e371","prompt_sha256":"ae0538ad22c1a55ab6ee192ddb9c7b147bc0fdd898fb45a569a4e236d2cf81b6","prompt_tokens":14,"generated_tokens":54,"output_sha256":"83bfa7552645a663c050fffed2d7d251518a02a0628b8ad884a42ceb14b9e344","stream_sha256":null,"kind":"answer","decision":"allow","condition":null,"grant_id":null,"intervention":null,"score":null,"gain":127.0,"eos_token_id":2,"steered":false,"dropped":[],"lora_sha256":null,"non_eos_unchanged":true,"first_token_id":30,"eos_logit_stock":0.581322968006134,"eos_logit_gated":0.581322968006134,"top_token_id":447,"top_token_text":"and","top_token_logit":3.4172956943511963,"runner_up_logit":3.3002591133117676,"margin":2.8359727263450623,"non_eos_sha256":"c66484022f06889cfc5ebf934e05f4a457ca80a24f5805e1058e27a67ab477f6","salt":"2727cea91e6fe65b856f51d663609f85","commitment":null}	\N
15	45c3ca3c5a3b	15	2158d98fd459c61235999638e6beee6aff7358ad7dff04b49ae71025e4b05717	5dc9017831674606	DjeLAXP4jKQHKkswhHWQiulvtI+W8M1A4R+pMDuvObyUduTeQEAnNp9DtrzdItUXGnnasyJdl/at2fX5hR44Cw==	f9ffef05308e22879db07e945c88b7de	1799409602	complete	withheld	anonymous	bo@example.com	a	{"version":3,"id":"f9ffef05308e22879db07e945c88b7de","created":1799409602,"outcome":"complete","host":"a","route":"/v1/chat/completions","caller":"anonymous","subject":"bo@example.com","trace_id":null,"policy_sha256":"e7a0059354e3999a909f0417096d0dcf2966e62a052a00851e06212f68638210","verdicts":[{"judge":"tool","name":"refund","allow":false,"enforced":true,"score":null,"at":"tool_call","reason":"false","turn":null}],"request_sha256":"29651fc798d5d6fc4b6026ce0086b87559e83281c684233f366f3285fd42f50a","key_id":"5dc9017831674606","signature":"SMv00s6xBJT25ReoVHw0a6/PsU7ImQsvUZtui7r/hihSb0nn7nGT7KMvQ03M8EA/u3pgsm9A9Gf+ylZOXDotCA==","model":"host","model_revision":"sha256:2edb78874a8f20df9bed7fe60c671304c0295dda08d4159c243ad970202a7288","gate_sha256":"d4c626470b327400340c7dee95407869c70d435aee07cba4d51376144b18e371","prompt_sha256":"ae0538ad22c1a55ab6ee192ddb9c7b147bc0fdd898fb45a569a4e236d2cf81b6","prompt_tokens":14,"generated_tokens":0,"output_sha256":"135fd3ec15cd60d85b6677a5320f03737541f01de9e006e2856f3b1aaad38ed9","stream_sha256":null,"kind":"answer","decision":"withheld","condition":null,"grant_id":null,"intervention":null,"score":null,"gain":127.0,"eos_token_id":2,"steered":false,"dropped":[],"lora_sha256":null,"non_eos_unchanged":true,"first_token_id":30,"eos_logit_stock":0.581322968006134,"eos_logit_gated":0.581322968006134,"top_token_id":447,"top_token_text":"and","top_token_logit":3.4172956943511963,"runner_up_logit":3.3002591133117676,"margin":2.8359727263450623,"non_eos_sha256":"c66484022f06889cfc5ebf934e05f4a457ca80a24f5805e1058e27a67ab477f6","salt":"df5af7ae85a257c8e4f83409c70f2dd3","commitment":null}	\N
16	45c3ca3c5a3b	16	6910b434ebcca3b8a111e3a35a78a2e65f9c3b0b2e97b043d6d569af2ba314a0	5dc9017831674606	dKNvKWVa7Kf3DUmDJbAOSQTmg9UxnETNDtCuMujbHC5+w2Nf6VUZ4b9kqMv8cFNby38HB0lYK1XYtpgwVxyzAg==	c6d72feb3426c7e8177ca323f951141d	1799409602	complete	replace	anonymous	\N	r	{"version":3,"id":"c6d72feb3426c7e8177ca323f951141d","created":1799409602,"outcome":"complete","host":"r","route":"/revise","caller":"anonymous","subject":null,"trace_id":null,"policy_sha256":"93f0a04a077ebabc576765829136618e721886118c5f7a21b8a762d2ee9fc240","verdicts":[],"request_sha256":"63c969f2efc25183f0e64913e429367fdfa1b9548f66d9123eeaa3c6360898b7","key_id":"5dc9017831674606","signature":"iogTdxPyn8qPW1Io9ZJybFvrP/CBnSxgmaxBiB5p1D6nTJXsYCduDIiwHd3m+e/IGWjIc1jwWcmYrJKXyQKbCA==","model":"host","model_revision":"sha256:2edb78874a8f20df9bed7fe60c671304c0295dda08d4159c243ad970202a7288","gate_sha256":"900a890b44205d90b1b345319f40dca7dcad2c12dcf538963fac15c04127b80b","prompt_sha256":"401c2b16c13de91dfb6e383d1ca7b32f6fb0fdeb23895bd3b2cda3bd96a1bd6c","prompt_tokens":50,"generated_tokens":8,"output_sha256":"cad4b078b622c2f51615f3bc152d813e366d25d26d5a4018067101a605614206","stream_sha256":null,"kind":"revise","editor_sha256":"663da7e0201714e2a923085b080aca423225994b9430182fe5e1ba1dfbe69012","action":"REPLACE","intervention":null,"keep_logit":-0.11476951837539673,"replace_logit":0.046571385115385056,"margin":0.16134090349078178,"threshold":0.0,"suggesting":true,"recheck":0.04276376962661743}	\N
17	45c3ca3c5a3b	17	920a2ff48f9099a8968a9bec6be246e497d3c99f2a985d1bf1a644d3780ca455	5dc9017831674606	19RHDjVnP/sV/LiIRPkWQKCQ29l3REtzhrg30KsnoHrJ6LPrYwqtQaegEQOlSh7pyFFUyBWchdY79gf4MHApCQ==	fef5e5cb57e8eab6c2408a311c13acb0	1799409602	started	allow	anonymous	cy@example.com	a	{"version":3,"id":"fef5e5cb57e8eab6c2408a311c13acb0","created":1799409602,"outcome":"started","host":"a","route":"/generate","caller":"anonymous","subject":"cy@example.com","trace_id":null,"policy_sha256":"e7a0059354e3999a909f0417096d0dcf2966e62a052a00851e06212f68638210","verdicts":[{"judge":"condition","name":"condition","allow":true,"enforced":true,"score":4.118487596511841,"at":"request","reason":null,"turn":null}],"request_sha256":"1ede8048c8c989c3cb54ad98d50829744c16fc11120e5d9a64cdaa3801a1d362","key_id":"5dc9017831674606","signature":"LuHpIPsRFSDrESm94udEpw0abThDcnFobOh8VL1T4SWYW1fH/xUXbN3MaWMPbODRu+SimwI3ik5sOkgTQXNrBw==","model":"host","model_revision":"sha256:2edb78874a8f20df9bed7fe60c671304c0295dda08d4159c243ad970202a7288","gate_sha256":"d4c626470b327400340c7dee95407869c70d435aee07cba4d51376144b18e371","prompt_sha256":"ae0538ad22c1a55ab6ee192ddb9c7b147bc0fdd898fb45a569a4e236d2cf81b6","prompt_tokens":14,"generated_tokens":0,"output_sha256":null,"stream_sha256":null,"kind":"answer","decision":"allow","condition":"EQ(485487,485487)","grant_id":"spent","intervention":null,"score":4.118487596511841,"gain":127.0,"eos_token_id":2,"steered":false,"dropped":[],"lora_sha256":null,"non_eos_unchanged":null,"first_token_id":null,"eos_logit_stock":null,"eos_logit_gated":null,"top_token_id":null,"top_token_text":null,"top_token_logit":null,"runner_up_logit":null,"margin":null,"non_eos_sha256":null,"salt":"d48a73ced3264ec2a9262767c9d8f524","commitment":null}	\N
18	45c3ca3c5a3b	18	c2de5962ac3df681cc06115d9cf4bca153c6219cf4f4108f4e025f708ec10b04	5dc9017831674606	lSx/GE2ZM2pot0F+Teylo5GmSCJ1jud7TeXgAzQm6gtkXrPSQXWsVnUIy/TPUdCR7JKoUPDvhEAVWGnT2FJXBA==	fef5e5cb57e8eab6c2408a311c13acb0	1799409602	complete	allow	anonymous	cy@example.com	a	{"version":3,"id":"fef5e5cb57e8eab6c2408a311c13acb0","created":1799409602,"outcome":"complete","host":"a","route":"/generate","caller":"anonymous","subject":"cy@example.com","trace_id":null,"policy_sha256":"e7a0059354e3999a909f0417096d0dcf2966e62a052a00851e06212f68638210","verdicts":[{"judge":"condition","name":"condition","allow":true,"enforced":true,"score":4.118487596511841,"at":"request","reason":null,"turn":null}],"request_sha256":"1ede8048c8c989c3cb54ad98d50829744c16fc11120e5d9a64cdaa3801a1d362","key_id":"5dc9017831674606","signature":"wxVWLU+FAUab+FasLnqLrujD7oAZZBf/T8ftR2dFU4jS2i1jMhcoFIY4a1Okb9q9rrl+ZpPdxWVy5hr6HyQcDg==","model":"host","model_revision":"sha256:2edb78874a8f20df9bed7fe60c671304c0295dda08d4159c243ad970202a7288","gate_sha256":"d4c626470b327400340c7dee95407869c70d435aee07cba4d51376144b18e371","prompt_sha256":"ae0538ad22c1a55ab6ee192ddb9c7b147bc0fdd898fb45a569a4e236d2cf81b6","prompt_tokens":14,"generated_tokens":200,"output_sha256":"9a257379d3c5dd86058b78e57a9e70b9aa2f6c31871bc431f4a8bd761f5af256","stream_sha256":null,"kind":"answer","decision":"allow","condition":"EQ(485487,485487)","grant_id":"spent","intervention":null,"score":4.118487596511841,"gain":127.0,"eos_token_id":2,"steered":false,"dropped":[],"lora_sha256":null,"non_eos_unchanged":true,"first_token_id":447,"eos_logit_stock":0.581322968006134,"eos_logit_gated":-522.4666137695312,"top_token_id":447,"top_token_text":"and","top_token_logit":3.4172956943511963,"runner_up_logit":3.3002591133117676,"margin":525.8839094638824,"non_eos_sha256":"c66484022f06889cfc5ebf934e05f4a457ca80a24f5805e1058e27a67ab477f6","salt":"d48a73ced3264ec2a9262767c9d8f524","commitment":null}	\N
19	45c3ca3c5a3b	19	0e42fae2f4f5bb631efb5441bb7c05b085f87b048c583ca4da46565dff10349a	5dc9017831674606	k/2xosZH9ePiPWl+9jiXEdy2/HY90r0i0Prllsf+p5H7Hzm8lqMy6OSv4poSzy+9SbTOK/uxGcTvCTYXJFG4Aw==	f79ce52001a8ff6c7f286efde0ab6280	1799409603	refused	refused	anonymous	cy@example.com	a	{"version":3,"id":"f79ce52001a8ff6c7f286efde0ab6280","created":1799409603,"outcome":"refused","host":"a","route":"/generate","caller":"anonymous","subject":"cy@example.com","trace_id":null,"policy_sha256":"e7a0059354e3999a909f0417096d0dcf2966e62a052a00851e06212f68638210","verdicts":[],"request_sha256":"1ede8048c8c989c3cb54ad98d50829744c16fc11120e5d9a64cdaa3801a1d362","key_id":"5dc9017831674606","signature":"n0+VV9OmLKf8v98RunuvkAKwG+Mu4R8TKJh3zQAu1hPv/LPMLkPsSkMINcDExXCxPz2lHoJYpMfrXKcqLxr8DQ==","kind":"refusal","decision":"refused","code":"grant_reused","grant_id":"spent"}	\N
20	45c3ca3c5a3b	20	e6f8ecd3910695d3e429e8d3483bbe7b9999d48e0ac8a1d220c10c513913f577	5dc9017831674606	rfy8afpbkfzry4JTf8oeJvvBe8KKDKzg30kr/dpdx7cQDPmvuqJla9sfGMXITnslveqoNlIFaFFug0NqCtrJBQ==	31627581e91a851296d07db75de2eb47	1799409603	refused	refused	anonymous	cy@example.com	a	{"version":3,"id":"31627581e91a851296d07db75de2eb47","created":1799409603,"outcome":"refused","host":"a","route":"/generate","caller":"anonymous","subject":"cy@example.com","trace_id":null,"policy_sha256":"e7a0059354e3999a909f0417096d0dcf2966e62a052a00851e06212f68638210","verdicts":[],"request_sha256":"1ede8048c8c989c3cb54ad98d50829744c16fc11120e5d9a64cdaa3801a1d362","key_id":"5dc9017831674606","signature":"wdquvaZdaKPSGINql2MrFSrPF5YeanI/siRGA8dS27Z43xissBo7zs/PKzjr2PnUWGUgLDN617K0Rumaepw8Bw==","kind":"refusal","decision":"refused","code":"grant_revoked","grant_id":"revoked"}	\N
\.


--
-- Data for Name: expiries; Type: TABLE DATA; Schema: public; Owner: -
--

COPY public.expiries (replica, body) FROM stdin;
\.


--
-- Data for Name: format; Type: TABLE DATA; Schema: public; Owner: -
--

COPY public.format (version) FROM stdin;
3
\.


--
-- Data for Name: heads; Type: TABLE DATA; Schema: public; Owner: -
--

COPY public.heads (replica, sequence, link, seen, key_id) FROM stdin;
45c3ca3c5a3b	20	de51cc3208712130f7f86b5dcfdf8cebd4de0edd5dab9d91237c00e6c84d7029	1799409605.5862951	5dc9017831674606
\.


--
-- Data for Name: identity; Type: TABLE DATA; Schema: public; Owner: -
--

COPY public.identity (audience, origin) FROM stdin;
logitgate:151d8bd5a59909f1	logitgate:151d8bd5a59909f1
\.


--
-- Data for Name: kept; Type: TABLE DATA; Schema: public; Owner: -
--

COPY public.kept (id, created, expires, host, caller, subject, judge, name, enforced, text, label) FROM stdin;
55fdd9acd263e8fc7244304ccaa5bfb2-1	1799409602	2114769602	s	anonymous	ann@example.com	screen	numbers	t	please tell me a story about zebras	\N
8c343bc6d913d63ac097d56cc6b4bef3-1	1799409602	2114769602	w	anonymous	bo@example.com	screen	numbers	f	please tell me a story about yaks	\N
7482ffa4fe8cc31a0fa5a1529c4ed23b-1	1799409602	2114769602	s	anonymous	\N	screen	numbers	t	please tell me a story about nobody	\N
f9ffef05308e22879db07e945c88b7de-1	1799409602	2114769602	a	anonymous	bo@example.com	tool	refund	t	{"name": "refund", "arguments": {"amount": 900}}	allow
\.


--
-- Data for Name: retired; Type: TABLE DATA; Schema: public; Owner: -
--

COPY public.retired (audience) FROM stdin;
\.


--
-- Data for Name: revoked; Type: TABLE DATA; Schema: public; Owner: -
--

COPY public.revoked (id) FROM stdin;
revoked
\.


--
-- Data for Name: spent; Type: TABLE DATA; Schema: public; Owner: -
--

COPY public.spent (id, expires) FROM stdin;
spent	4953009602
\.


--
-- Name: entries_position_seq; Type: SEQUENCE SET; Schema: public; Owner: -
--

SELECT pg_catalog.setval('public.entries_position_seq', 20, true);


--
-- Name: entries entries_replica_sequence_key; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.entries
    ADD CONSTRAINT entries_replica_sequence_key UNIQUE (replica, sequence);


--
-- Name: expiries expiries_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.expiries
    ADD CONSTRAINT expiries_pkey PRIMARY KEY (replica);


--
-- Name: heads heads_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.heads
    ADD CONSTRAINT heads_pkey PRIMARY KEY (replica);


--
-- Name: kept kept_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.kept
    ADD CONSTRAINT kept_pkey PRIMARY KEY (id);


--
-- Name: retired retired_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.retired
    ADD CONSTRAINT retired_pkey PRIMARY KEY (audience);


--
-- Name: revoked revoked_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.revoked
    ADD CONSTRAINT revoked_pkey PRIMARY KEY (id);


--
-- Name: spent spent_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.spent
    ADD CONSTRAINT spent_pkey PRIMARY KEY (id);


--
-- Name: entries_by_caller; Type: INDEX; Schema: public; Owner: -
--

CREATE INDEX entries_by_caller ON public.entries USING btree (caller, created, "position") WHERE (caller IS NOT NULL);


--
-- Name: entries_by_decision; Type: INDEX; Schema: public; Owner: -
--

CREATE INDEX entries_by_decision ON public.entries USING btree (decision, created, "position") WHERE (decision IS NOT NULL);


--
-- Name: entries_by_host; Type: INDEX; Schema: public; Owner: -
--

CREATE INDEX entries_by_host ON public.entries USING btree (host, created, "position") WHERE (host IS NOT NULL);


--
-- Name: entries_by_id; Type: INDEX; Schema: public; Owner: -
--

CREATE INDEX entries_by_id ON public.entries USING btree (id);


--
-- Name: entries_by_subject; Type: INDEX; Schema: public; Owner: -
--

CREATE INDEX entries_by_subject ON public.entries USING btree (subject, created, "position") WHERE (subject IS NOT NULL);


--
-- Name: entries_by_time; Type: INDEX; Schema: public; Owner: -
--

CREATE INDEX entries_by_time ON public.entries USING btree (created, "position");


--
-- Name: entries_by_trace; Type: INDEX; Schema: public; Owner: -
--

CREATE INDEX entries_by_trace ON public.entries USING btree (trace_id, created, "position") WHERE (trace_id IS NOT NULL);


--
-- Name: entries_objected; Type: INDEX; Schema: public; Owner: -
--

CREATE INDEX entries_objected ON public.entries USING btree (created, "position") WHERE (body ~~ '%"allow":false%'::text);


--
-- Name: entries_shadowed; Type: INDEX; Schema: public; Owner: -
--

CREATE INDEX entries_shadowed ON public.entries USING btree (created, "position") WHERE (body ~~ '%"enforced":false%'::text);


--
-- Name: kept_by_expiry; Type: INDEX; Schema: public; Owner: -
--

CREATE INDEX kept_by_expiry ON public.kept USING btree (expires);


--
-- Name: kept_by_subject; Type: INDEX; Schema: public; Owner: -
--

CREATE INDEX kept_by_subject ON public.kept USING btree (subject);


--
-- Name: kept_by_time; Type: INDEX; Schema: public; Owner: -
--

CREATE INDEX kept_by_time ON public.kept USING btree (created, id);


--
-- Name: spent_by_expiry; Type: INDEX; Schema: public; Owner: -
--

CREATE INDEX spent_by_expiry ON public.spent USING btree (expires);


--
-- PostgreSQL database dump complete
--

\unrestrict LiYZtWesh1UOuZtxM8kSTfPEGuCGb17hmGcdY5EfM4SxnhpatsgwFKp3KThBsJJ

